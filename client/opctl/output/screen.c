#include "client/opctl/output/screen.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/timing.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

/* The other screen, the cursor, and the wrapping of lines. */
#define TAKE "\033[?1049h\033[?25l\033[?7l"
#define GIVE_BACK "\033[?7h\033[?25h\033[?1049l"

enum {
    DEFAULT_ROWS = 24,
    DEFAULT_COLUMNS = 80,
    CONTROL_D = 4,
};

static const int endings[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

static struct termios original;
static bool has_keys;
static int redraws = -1; /* an eventfd, since a signal may go to a thread of the client's */

/* The handlers call only what is safe in one. */

static void emit(const char *text)
{
    ssize_t written = write(STDOUT_FILENO, text, strlen(text));

    (void)written;
}

static void take(void)
{
    struct termios raw = original;

    raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    raw.c_cc[VMIN] = 1;
    raw.c_cc[VTIME] = 0;
    if (has_keys) {
        (void)tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    }
    emit(TAKE);
}

static void give_back(void)
{
    emit(GIVE_BACK);
    if (has_keys) {
        (void)tcsetattr(STDIN_FILENO, TCSANOW, &original);
    }
}

static void on_signal(int number)
{
    int saved = errno;

    if (number == SIGTSTP) {
        give_back();
        (void)raise(SIGSTOP);
        take();
    } else if (number != SIGWINCH) {
        give_back();
        (void)signal(number, SIG_DFL);
        (void)raise(number);
    }
    (void)eventfd_write(redraws, 1);
    errno = saved;
}

static void handle_signals(void (*handler)(int))
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};

    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        (void)sigaction(endings[i], &action, NULL);
    }
    (void)sigaction(SIGTSTP, &action, NULL);
    (void)sigaction(SIGWINCH, &action, NULL);
}

bool screen_is_usable(void)
{
    const char *name = getenv("TERM");

    return isatty(STDOUT_FILENO) && name && name[0] && strcmp(name, "dumb") != 0;
}

void screen_open(void)
{
    static char frame[64 << 10]; /* one write for each, so that nothing flickers */

    (void)setvbuf(stdout, frame, _IOFBF, sizeof frame);
    has_keys = tcgetattr(STDIN_FILENO, &original) == 0;
    redraws = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    handle_signals(on_signal);
    take();
}

void screen_close(void)
{
    (void)fflush(stdout);
    give_back();
    handle_signals(SIG_DFL);
    (void)close(redraws);
    redraws = -1;
    has_keys = false;
}

struct screen_size screen_clear(void)
{
    struct winsize size = {0};

    /* Row by row: some terminals keep a screen that is cleared whole in their history. */
    (void)fputs("\033[2;1H\033[J\033[H\033[K", stdout);
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0) {
        return (struct screen_size){DEFAULT_ROWS, DEFAULT_COLUMNS};
    }
    return (struct screen_size){size.ws_row, size.ws_col};
}

enum screen_event screen_wait(double until_us)
{
    struct pollfd sources[] = {{redraws, POLLIN, 0}, {has_keys ? STDIN_FILENO : -1, POLLIN, 0}};
    eventfd_t count;
    char key;

    (void)fflush(stdout);
    for (double left_us; (left_us = until_us - now_us()) > 0;) {
        if (poll(sources, COUNT_OF(sources), (int)(left_us / 1000) + 1) <= 0) {
            continue;
        }
        if (sources[0].revents && eventfd_read(redraws, &count) == 0) {
            return SCREEN_REDRAW;
        }
        if (sources[1].revents &&
            (read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q' || key == CONTROL_D)) {
            return SCREEN_QUIT;
        }
    }
    return SCREEN_TIME_IS_UP;
}
