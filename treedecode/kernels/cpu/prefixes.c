// The batch is a tree: all sequences may share a system prompt, some of them a document, and a few a conversation.
// Forks list the same blocks, so this rank's page tables alone show that tree.
#include "prefixes.h"

#include <stdlib.h>

typedef struct {
  Scene scene;
  int index, sharable_pages;
} Member;

typedef struct {
  const Layout* layout;
  Prefixes* found;
} Search;

// Counts the leading pages that are full, and that need no mask for any of the sequence's queries.
static int sharable_pages(Scene scene) {
  const Work* work = scene.work;
  if (!work->query_tokens || head_rows(scene.step, work) > DECODE_ROWS || scene.masking->blocks.data) return 0;
  Reach reach = reach_of(scene, 0, work->query_tokens - 1);
  if (reach.plain_from > -scene.length) return 0;  // The window has left the start behind.
  int full_pages = work->shard.local_tokens / PAGE_TOKENS;
  return pages_before(work->shard.positions, full_pages, scene.length + reach.plain_below - PAGE_TOKENS + 1);
}

static int share_page(const Search* search, const Member* a, const Member* b, int page) {
  const Shard *first = &a->scene.work->shard, *second = &b->scene.work->shard;
  if (page >= a->sharable_pages || page >= b->sharable_pages) return 0;
  long tiles = (long)search->found->step.kv_heads * PAGE_TILES, block_tiles = search->layout->block_tiles;
  for (long block = page * tiles / block_tiles; block * block_tiles < (page + 1) * tiles; block++)
    if (first->blocks[block] != second->blocks[block]) return 0;
  return 1;
}

// Moves those that share the page with the first member up behind it, and returns the size of that group.
static int gather_group(const Search* search, Member* members, int count, int page) {
  int size = 1;
  for (int i = 1; i < count; i++)
    if (share_page(search, members, &members[i], page)) {
      Member moved = members[i];
      members[i] = members[size], members[size++] = moved;
    }
  return size;
}

static Query* list_queries(const Member* member, Query* query) {
  Scene scene = member->scene;
  for (int token = 0; token < scene.work->query_tokens; token++)
    *query++ = (Query){scene.work, token, scene.length + place_of(scene, token_position(scene, token))};
  return query;
}

// The members share their pages before `page`. A subtree's queries are adjacent, so one list serves all levels.
// Returns the end of the members' queries.
static Query* descend(const Search* search, Member* members, int count, int page, Query* queries) {
  for (int size; count; members += size, count -= size) {
    size = gather_group(search, members, count, page);
    if (size == 1) {
      search->found->own_pages[members->index] = page;
      if (page) queries = list_queries(members, queries);
      continue;
    }
    int stop = page + 1;
    while (gather_group(search, members, size, stop) == size) stop++;
    SharedPages* shared = &search->found->shared[search->found->count++];
    *shared = (SharedPages){{.shard = members->scene.work->shard}, queries, page, stop};
    shared->work.shard.length = shared->work.shard.positions[stop - 1] + PAGE_TOKENS;
    queries = descend(search, members, size, stop, queries);
    shared->work.query_tokens = queries - shared->queries;
  }
  return queries;
}

Prefixes* td_find_prefixes(const Step* step, const Layout* layout, const Work* works, const Masking* maskings) {
  const int count = step->count;
  size_t bytes_per_work = sizeof(SharedPages) + sizeof(Member) + DECODE_ROWS * sizeof(Query) + sizeof(int);
  Prefixes* found = malloc(sizeof(Prefixes) + count * bytes_per_work);
  if (!found) return NULL;
  SharedPages* shared = (SharedPages*)(found + 1);  // A tree has fewer branching nodes than leaves.
  Member* members = (Member*)(shared + count);
  Query* queries = (Query*)(members + count);
  *found = (Prefixes){*step, shared, 0, (int*)(queries + count * DECODE_ROWS)};
  found->step.causal = found->step.window = 0;
  for (int i = 0; i < count; i++) {
    Scene scene = scene_of(step, &works[i], maskings ? &maskings[i] : NULL);
    members[i] = (Member){scene, i, sharable_pages(scene)};
  }
  descend(&(Search){layout, found}, members, count, 0, queries);
  return found;
}
