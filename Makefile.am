ACLOCAL_AMFLAGS = -I m4

plugindir = $(pkglibdir)/plugins

AM_CPPFLAGS = -include $(top_builddir)/config.h -I$(top_srcdir) -I$(top_srcdir)/proto/include \
	$(MSGPACK_CFLAGS)
AM_CFLAGS = $(OPD_CFLAGS)
plugin_link_flags = -module -avoid-version -shared -Wl,--no-undefined

bin_PROGRAMS =
pkglibexec_PROGRAMS =
check_PROGRAMS =
lib_LTLIBRARIES =
plugin_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
pkginclude_HEADERS =
BUILT_SOURCES =
CLEANFILES =
TESTS =
EXTRA_DIST = .ci .clang-format .clang-tidy CHANGELOG.md CONTRIBUTING.md LICENSE README.md \
	deploy docs tools

include proto/Makemodule.am
include daemon/base/Makemodule.am
include daemon/link/Makemodule.am
include daemon/registry/Makemodule.am
include daemon/engine/Makemodule.am
include daemon/engine/onnx/Makemodule.am
include daemon/check/Makemodule.am
include daemon/quantize/Makemodule.am
include daemon/worker/Makemodule.am
include daemon/server/Makemodule.am
include daemon/server/frontends/oip/Makemodule.am
include daemon/server/frontends/http/Makemodule.am
include daemon/server/frontends/grpc/Makemodule.am
include daemon/server/frontends/zmq/Makemodule.am
include daemon/relay/Makemodule.am
include plugins/common/Makemodule.am
include plugins/reference/Makemodule.am
include plugins/xnnpack/Makemodule.am
include plugins/simd/Makemodule.am
include plugins/cudnn/Makemodule.am
include plugins/example/Makemodule.am
include client/libopd/Makemodule.am
include client/opctl/Makemodule.am
include client/python/Makemodule.am
include deploy/completion/Makemodule.am
include deploy/systemd/Makemodule.am
include docs/man/Makemodule.am
include tests/unit/Makemodule.am
include tests/kernels/Makemodule.am
include tests/plugins/Makemodule.am
include tests/cudnn/Makemodule.am
include tests/fuzz/Makemodule.am
include tests/e2e/Makemodule.am
include tests/bench/Makemodule.am

# Whole folders are shipped, and Python leaves its caches in them.
dist-hook:
	find $(distdir) -name __pycache__ -prune -exec rm -rf {} +
