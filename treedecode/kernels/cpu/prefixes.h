// Finds the pages that several sequences of a batch share, so that each is read once for all of their queries.
#pragma once
#include "tiles.h"

// Local pages that several sequences hold, and of which all their queries see every key.
typedef struct {
  Work work;  // It has one of those sequences' shards, and counts the query tokens of all.
  const Query* queries;
  int first_page, stop_page;
} SharedPages;

typedef struct {
  Step step;  // It is the batch's step without a causal mask or a window.
  SharedPages* shared;
  int count;
  int* own_pages;  // For each work, this is the first page that is in none of `shared`.
} Prefixes;

// `maskings` may be null. Returns what the caller must free, or null if out of memory.
Prefixes* td_find_prefixes(const Step* step, const Layout* layout, const Work* works, const Masking* maskings);
