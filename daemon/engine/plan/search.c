/* Dynamic programming over the nodes in order. A state records all that the rest of the graph can
 * see of the choices so far: for each live value the placements in which it exists, and for each
 * node yet to come the open region, if any, that has claimed it. Both live in cells, which are
 * reused as values die. Of two equal states only the cheaper matters, and so does a state that
 * could buy another's placements and still be cheaper. What is left is cut to a beam. */
#include "daemon/engine/plan/search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "proto/util/text.h"

enum {
    WIDEST_BEAM = 96,
    NARROWEST_BEAM = 8,
    BEAM_CELLS = 4096,    /* the beam narrows as states grow, which bounds the work per node */
    DOMINANCE_CHECKS = 6, /* how many cheaper states may try to make one needless */
    STATE_BUCKETS = 1024,
};

struct path {
    struct choice *choice;
    const struct path *before;
};

struct state {
    double cost;
    const struct path *path;
    struct choice *opened; /* at the current node; not yet on the path */
    size_t cells;          /* where they start in its generation's array */
    uint64_t claims;       /* a hash of the claim cells */
};

struct generation {
    struct state *states;
    uint32_t *cells;
    size_t count;
    size_t used_cells; /* a state that replaces an equal one leaves that one's behind */
    size_t capacity;
};

struct node_facts {
    struct candidate *candidates;
    double floor; /* its least cost alone, by which regions are compared with open plans */
    size_t cell;  /* of its claim; SIZE_MAX if no region that starts earlier includes it */
};

/* The value that a cell is for, at the current node. */
struct cell_value {
    const struct placements *placements;
    double worth; /* the most that one more placement could save */
};

struct search {
    struct space space;
    const struct graph *graph;
    struct node_facts *nodes;
    size_t *value_cells; /* by value id */
    int *outgoing;       /* by value id, as in the solution */
    size_t claim_cells;  /* these come first */
    size_t width;
    struct cell_value *cell_values; /* by cell */
    struct choice **open_regions;   /* a claim cell holds an index into this, plus one */
    size_t open_region_count;
    struct generation now;
    struct generation next;
    uint32_t
        buckets[STATE_BUCKETS]; /* by a hash of all cells: a state in `next` that may have them */
};

static size_t last_use(const struct value *value)
{
    const opd_value *base = &value->base;

    return node_of(base->consumer_count ? base->consumers[base->consumer_count - 1]
                                        : base->producer)
        ->index;
}

/* The input, if it is no constant and no earlier input of this node is the same value. */
static const struct value *distinct_input(const struct node *node, size_t index)
{
    const struct value *input = node_in(node, index);

    for (size_t i = 0; input && input->base.consumer_count > 1 && i < index; i++) {
        if (node_in(node, i) == input) {
            return NULL;
        }
    }
    return input && !input->constant ? input : NULL;
}

static bool is_first_use(const struct value *input, const struct node *node)
{
    return !input->base.producer && input->base.consumers[0] == &node->base;
}

/* ---- Before the search: candidates and cells ---- */

static opd_status find_candidates(struct search *search, const struct candidate *const *like,
                                  opd_error *error)
{
    const struct plan_problem *problem = search->space.problem;

    for (size_t i = 0; i < search->graph->node_count; i++) {
        struct node_facts *facts = &search->nodes[i];
        double floor = INFINITY;

        if ((!like || like[i]) &&
            candidates_find(problem->host, search->graph->nodes[i], &problem->policy,
                            like ? like[i] : NULL, search->space.pool, &facts->candidates, error)) {
            return error->status;
        }
        for (const struct candidate *one = facts->candidates; one; one = one->next) {
            space_survey(&search->space, one);
            floor = one->region->node_count == 1 ? fmin(floor, one->cost) : floor;
        }
        facts->floor = isfinite(floor) ? floor : 0;
    }
    return OPD_OK;
}

struct free_cells {
    size_t *stack;
    size_t count;
};

static size_t take_cell(struct search *search, struct free_cells *cells)
{
    return cells->count > 0 ? cells->stack[--cells->count] : search->width++;
}

static void assign_claim_cells(struct search *search, struct free_cells *cells)
{
    for (size_t i = 0; i < search->graph->node_count; i++) {
        search->nodes[i].cell = SIZE_MAX;
    }
    for (size_t i = 0; i < search->graph->node_count; i++) {
        for (const struct candidate *one = search->nodes[i].candidates; one; one = one->next) {
            for (size_t j = 1; j < one->region->node_count; j++) {
                struct node_facts *member = &search->nodes[node_of(one->region->nodes[j])->index];

                member->cell = member->cell == SIZE_MAX ? take_cell(search, cells) : member->cell;
            }
        }
        if (search->nodes[i].cell != SIZE_MAX) {
            cells->stack[cells->count++] = search->nodes[i].cell;
        }
    }
    search->claim_cells = search->width;
    cells->count = 0;
}

static void assign_value_cells(struct search *search, const struct node *node,
                               struct free_cells *cells)
{
    for (size_t i = 0; i < node->base.input_count; i++) {
        const struct value *input = distinct_input(node, i);

        if (input && is_first_use(input, node)) {
            search->value_cells[input->id] = take_cell(search, cells);
        }
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        search->value_cells[node_out(node, i)->id] = take_cell(search, cells);
    }
    for (size_t i = 0; i < node->base.input_count + node->base.output_count; i++) {
        const struct value *value = i < node->base.input_count
                                        ? distinct_input(node, i)
                                        : node_out(node, i - node->base.input_count);

        if (value && last_use(value) == node->index) {
            cells->stack[cells->count++] = search->value_cells[value->id];
        }
    }
}

static bool assign_cells(struct search *search)
{
    const struct graph *graph = search->graph;
    struct free_cells cells = {
        pool_allocate(search->space.pool, graph->node_count + graph->value_count, sizeof(size_t)),
        0};

    if (!cells.stack) {
        return false;
    }
    assign_claim_cells(search, &cells);
    for (size_t i = 0; i < graph->node_count; i++) {
        assign_value_cells(search, graph->nodes[i], &cells);
    }
    for (size_t i = 0; i < graph->input_count; i++) {
        (void)space_place_dense(&search->space, graph->inputs[i],
                                search->space.problem->input_orders[i], STORAGE_PLAIN);
    }
    search->cell_values =
        pool_allocate(search->space.pool, search->width, sizeof *search->cell_values);
    return search->cell_values && !search->space.out_of_memory;
}

/* ---- One step of one state ---- */

static uint32_t *cell_of(const struct search *search, uint32_t *cells, const struct value *value)
{
    return &cells[search->value_cells[value->id]];
}

static void admit_inputs(const struct search *search, const struct node *node, uint32_t *cells)
{
    for (size_t i = 0; i < node->base.input_count; i++) {
        const struct value *input = distinct_input(node, i);

        if (input && is_first_use(input, node)) {
            *cell_of(search, cells, input) = placement_bit(PLACEMENT_SENT);
        }
    }
}

static double retire(struct search *search, const struct node *node, const struct value *value,
                     uint32_t *cells)
{
    double cost = 0;

    if (value && last_use(value) == node->index) {
        uint32_t *cell = cell_of(search, cells, value);

        if (value->base.flags & OPD_VALUE_OUTPUT) {
            cost = route_output(&search->space, value, *cell, &search->outgoing[value->id]);
        }
        *cell = 0;
    }
    return cost;
}

/* Takes the cells past one node of a choice's region, and returns what its layouts cost. With
 * `placements`, notes how each input that this node brings is read. */
static double advance(struct search *search, const struct node *node, struct choice *choice,
                      uint32_t *cells, int *placements)
{
    double cost = 0;

    for (size_t i = 0; i < choice->demand_count; i++) {
        struct demand *demand = &choice->demands[i];
        int chosen;

        if (demand->node == node->index) {
            cost += route_demand(&search->space, demand, cell_of(search, cells, demand->value),
                                 &chosen);
            if (placements) {
                placements[demand->operand] = chosen;
            }
        }
    }
    for (size_t i = 0;
         node == region_last(choice->candidate->region) && i < node->base.output_count; i++) {
        *cell_of(search, cells, node_out(node, i)) = 1U << choice->outputs[i];
    }
    for (size_t i = 0; i < node->base.input_count; i++) {
        cost += retire(search, node, distinct_input(node, i), cells);
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        cost += retire(search, node, node_out(node, i), cells);
    }
    return cost;
}

/* Claims the region's later nodes, and returns its cost above its nodes' floors, or INFINITY. */
static double open_region(const struct search *search, const struct choice *choice, uint32_t claim,
                          uint32_t *cells)
{
    const opd_region *region = choice->candidate->region;
    double cost = choice->candidate->cost;

    for (size_t i = 0; i < region->node_count; i++) {
        const struct node_facts *member = &search->nodes[node_of(region->nodes[i])->index];

        cost -= member->floor;
        if (i > 0 && cells[member->cell]) {
            return INFINITY;
        }
        if (i > 0) {
            cells[member->cell] = claim;
        }
    }
    return cost;
}

static bool reserve(struct generation *generation, size_t count, size_t width)
{
    if (count <= generation->capacity) {
        return true;
    }
    struct state *states = reallocarray(generation->states, count, 2 * sizeof *states);
    generation->states = states ? states : generation->states;
    uint32_t *cells = reallocarray(generation->cells, count, 2 * (width + 1) * sizeof *cells);
    generation->cells = cells ? cells : generation->cells;
    generation->capacity = states && cells ? 2 * count : generation->capacity;
    return states && cells;
}

/* Most successors equal another, once the node's inputs have died. Dropping them here spares the
 * sort; select_beam() finds those that the table misses. */
static void add_successor(struct search *search, struct state child)
{
    struct generation *next = &search->next;
    const uint32_t *cells = next->cells + child.cells;
    size_t bytes = search->width * sizeof *cells;
    uint32_t *bucket = &search->buckets[hash_bytes(cells, bytes) % STATE_BUCKETS];

    if (*bucket >= next->count ||
        memcmp(next->cells + next->states[*bucket].cells, cells, bytes) != 0) {
        *bucket = (uint32_t)next->count++;
    } else if (next->states[*bucket].cost <= child.cost) {
        return;
    }
    child.claims = hash_bytes(cells, search->claim_cells * sizeof *cells);
    next->states[*bucket] = child;
    next->used_cells += search->width;
}

/* Adds a successor to the next generation, which has room. `claim` is 0 for a claimed node. */
static void extend(struct search *search, const struct node *node, const struct state *state,
                   struct choice *choice, uint32_t claim)
{
    struct state child = {state->cost, state->path, claim ? choice : NULL, search->next.used_cells,
                          0};
    uint32_t *cells = search->next.cells + child.cells;

    memcpy(cells, search->now.cells + state->cells, search->width * sizeof *cells);
    if (claim) {
        child.cost += open_region(search, choice, claim, cells);
    } else {
        cells[search->nodes[node->index].cell] = 0;
    }
    if (isfinite(child.cost)) {
        child.cost += advance(search, node, choice, cells, NULL);
    }
    if (isfinite(child.cost)) {
        add_successor(search, child);
    }
}

/* ---- One node ---- */

static int by_cost(const void *left, const void *right)
{
    const struct state *a = left;
    const struct state *b = right;

    if (a->cost != b->cost) {
        return a->cost < b->cost ? -1 : 1;
    }
    return a->cells < b->cells ? -1 : 1;
}

static bool dominates(const struct search *search, const struct state *cheap,
                      const struct state *costly)
{
    const uint32_t *have = search->next.cells + cheap->cells;
    const uint32_t *want = search->next.cells + costly->cells;
    double cost = cheap->cost;

    for (size_t i = search->claim_cells; i < search->width && cost <= costly->cost; i++) {
        const struct cell_value *cell = &search->cell_values[i];

        if (want[i] == have[i]) {
            continue;
        }
        /* Having more can cost too: a wide placement bars the use of narrow ones as its source. */
        bool barred = (have[i] & cell->placements->wide) && !(want[i] & cell->placements->wide);
        cost += cell->worth * (__builtin_popcount(want[i] & ~have[i]) + barred);
    }
    return cost <= costly->cost;
}

static bool is_needless(const struct search *search, const struct state *state, size_t kept)
{
    const uint32_t *cells = search->next.cells;
    size_t others = 0;

    for (const struct state *other = search->next.states; other < search->next.states + kept;
         other++) {
        if (other->claims != state->claims) {
            continue;
        }
        size_t count = others++ < DOMINANCE_CHECKS ? search->claim_cells : search->width;
        if (memcmp(cells + other->cells, cells + state->cells, count * sizeof *cells) == 0 &&
            dominates(search, other, state)) {
            return true;
        }
    }
    return false;
}

static bool select_beam(struct search *search)
{
    struct generation next = search->next;
    size_t beam = size_max(size_min(BEAM_CELLS / (search->width + 1), WIDEST_BEAM), NARROWEST_BEAM);
    size_t kept = 0;

    qsort(next.states, next.count, sizeof *next.states, by_cost);
    for (size_t i = 0; i < next.count && kept < beam; i++) {
        struct state state = next.states[i];

        if (is_needless(search, &state, kept)) {
            continue;
        }
        if (state.opened) {
            struct path path = {state.opened, state.path};

            state.path = pool_copy(search->space.pool, &path, 1, sizeof path);
            if (!state.path) {
                return false;
            }
        }
        next.states[kept++] = state;
    }
    next.count = kept;
    search->next = search->now;
    search->next.count = search->next.used_cells = 0;
    search->now = next;
    return true;
}

/* A strided reader cannot ask for a conversion, so each may pay a surcharge instead. */
static void note_worth(struct search *search, const struct value *value)
{
    struct cell_value *cell = &search->cell_values[search->value_cells[value->id]];

    cell->placements = &search->space.placements[value->id];
    cell->worth = route_bound(&search->space.problem->policy, value) * 2 *
                  (double)size_max(value->base.consumer_count, 1);
}

static void survey(struct search *search, const struct node *node)
{
    for (size_t i = 0; i < search->now.count; i++) {
        admit_inputs(search, node, search->now.cells + search->now.states[i].cells);
    }
    for (size_t i = 0; i < node->base.input_count; i++) {
        const struct value *input = distinct_input(node, i);
        uint32_t present = 0;

        for (size_t j = 0; input && j < search->now.count; j++) {
            present |= *cell_of(search, search->now.cells + search->now.states[j].cells, input);
        }
        if (input) {
            search->space.present[input->id] = present;
            note_worth(search, input);
        }
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        note_worth(search, node_out(node, i));
    }
}

static bool visit(struct search *search, const struct node *node)
{
    const struct node_facts *facts = &search->nodes[node->index];
    size_t first = search->open_region_count;

    survey(search, node);
    for (struct choice *choice = space_choices(&search->space, facts->candidates); choice;
         choice = choice->next) {
        if (!POOL_APPEND(search->space.pool, search->open_regions, search->open_region_count,
                         choice)) {
            return false;
        }
    }
    size_t choices = search->open_region_count - first;
    if (search->space.out_of_memory ||
        !reserve(&search->next, search->now.count * (choices + 1), search->width)) {
        return false;
    }
    for (size_t i = 0; i < search->now.count; i++) {
        const struct state *state = &search->now.states[i];
        uint32_t claim =
            facts->cell == SIZE_MAX ? 0 : search->now.cells[state->cells + facts->cell];

        if (claim) {
            extend(search, node, state, search->open_regions[claim - 1], 0);
        }
        for (size_t j = first; !claim && j < search->open_region_count; j++) {
            extend(search, node, state, search->open_regions[j], (uint32_t)j + 1);
        }
    }
    return select_beam(search);
}

/* ---- The whole graph ---- */

/* Walks the best path forward once more, to learn which placement each input was read from. */
static bool conclude(struct search *search, struct solution *solution)
{
    const struct graph *graph = search->graph;
    struct pool *pool = search->space.pool;
    struct choice **chosen = pool_allocate(pool, graph->node_count, sizeof *chosen);
    uint32_t *cells = pool_allocate(pool, search->width, sizeof *cells);

    solution->decisions = pool_allocate(pool, graph->node_count, sizeof *solution->decisions);
    if (!chosen || !cells || !solution->decisions) {
        return false;
    }
    solution->placements = search->space.placements;
    solution->outgoing = search->outgoing;
    solution->cost = 0;
    search->space.concluding = true;
    for (size_t i = 0; i < graph->value_count; i++) {
        search->outgoing[i] = -1;
    }
    for (const struct path *path = search->now.states[0].path; path; path = path->before) {
        const struct candidate *candidate = path->choice->candidate;
        struct decision *decision = &solution->decisions[region_last(candidate->region)->index];

        *decision = (struct decision){
            candidate, path->choice->order,
            pool_allocate(pool, candidate->region->input_count, sizeof *decision->placements)};
        if (!decision->placements) {
            return false;
        }
        for (size_t i = 0; i < candidate->region->node_count; i++) {
            chosen[node_of(candidate->region->nodes[i])->index] = path->choice;
        }
        solution->cost += candidate->cost;
    }
    for (size_t i = 0; i < graph->node_count; i++) {
        size_t last = region_last(chosen[i]->candidate->region)->index;

        admit_inputs(search, graph->nodes[i], cells);
        solution->cost += advance(search, graph->nodes[i], chosen[i], cells,
                                  solution->decisions[last].placements);
    }
    return true;
}

static opd_status refuse(const struct plan_problem *problem, const struct node *node,
                         opd_error *error)
{
    opd_error_set(error, OPD_UNSUPPORTED, "no kernel%s%s takes it",
                  problem->policy.plugin ? " of plugin " : "",
                  problem->policy.plugin ? problem->policy.plugin->table.name : "");
    candidates_explain(problem->host, node, &problem->policy, error);
    return node_prefix_error(node, error);
}

static opd_status walk(struct search *search, struct solution *solution, opd_error *error)
{
    if (!assign_cells(search) || !reserve(&search->now, 1, search->width)) {
        return FAIL_NO_MEMORY(error);
    }
    search->now.states[0] = (struct state){0};
    search->now.count = 1;
    memset(search->now.cells, 0, search->width * sizeof *search->now.cells);
    for (size_t i = 0; i < search->graph->node_count; i++) {
        if (!visit(search, search->graph->nodes[i])) {
            return FAIL_NO_MEMORY(error);
        }
        if (search->now.count == 0) {
            return refuse(search->space.problem, search->graph->nodes[i], error);
        }
    }
    return conclude(search, solution) && !search->space.out_of_memory ? OPD_OK
                                                                      : FAIL_NO_MEMORY(error);
}

opd_status search(const struct plan_problem *problem, const struct candidate *const *like,
                  struct pool *pool, struct solution *solution, opd_error *error)
{
    const struct graph *graph = problem->graph;
    struct search search = {
        .space = {.problem = problem,
                  .pool = pool,
                  .placements = pool_allocate(pool, graph->value_count, sizeof(struct placements)),
                  .present = pool_allocate(pool, graph->value_count, sizeof(uint32_t))},
        .graph = graph,
        .nodes = pool_allocate(pool, graph->node_count, sizeof *search.nodes),
        .value_cells = pool_allocate(pool, graph->value_count, sizeof(size_t)),
        .outgoing = pool_allocate(pool, graph->value_count, sizeof(int)),
    };

    if (!search.space.placements || !search.space.present || !search.nodes || !search.value_cells ||
        !search.outgoing) {
        return FAIL_NO_MEMORY(error);
    }
    opd_status status = find_candidates(&search, like, error);
    status = status ? status : walk(&search, solution, error);
    free(search.now.states);
    free(search.now.cells);
    free(search.next.states);
    free(search.next.cells);
    return status;
}
