// Finding a row of a paged cache.
#pragma once

#include "threads/team.h"
#include "vectors/rows.h"

namespace torch_pypto {
namespace {

inline Range visible(const Paging& paging, Index token) {
  const Index length = paging.lengths[token];
  return {paging.window ? larger<Index>(length - paging.window, 0) : 0, length};
}

// No token of the call sees more positions.
inline Index most_visible(const Paging& paging) { return paging.table_width * paging.page_size; }

inline Elements row_of(const Cache& cache, Index page, Index offset) {
  return Elements{cache.data, cache.dtype} +
         (page * cache.page_stride + offset * cache.token_stride);
}

// `position` must be one that the token sees.
inline Elements row_at(const Cache& cache, const Paging& paging, Index token, Index position) {
  const Index* pages = paging.table + paging.sequences[token] * paging.table_width;
  return row_of(cache, pages[position / paging.page_size], position % paging.page_size);
}

// Stores `width` elements from `offset` in the token's slot, if it has one.
NEVER_INLINE void write_cache(const Cache& cache, const Paging& paging, Index token, const float* x,
                              Index offset, Index width) {
  const Index slot = paging.slots[token];
  if (slot < 0) return;
  store_row(row_of(cache, slot / paging.page_size, slot % paging.page_size) + offset, x, width);
}

inline void write_cache(const Cache& cache, const Paging& paging, Index token, const float* x) {
  write_cache(cache, paging, token, x, 0, cache.width);
}

inline Unchecked from_row(Unchecked indices, Index first) {
  if (!indices) return indices;
  indices.data = static_cast<const char*>(indices.data) +
                 first * indices.row_stride * (indices.is_int32 ? 4 : 8);
  return indices;
}

inline Index index_at(const Unchecked& indices, Index index, Index column) {
  const Index offset = index * indices.row_stride + column * indices.col_stride;
  return indices.is_int32 ? static_cast<const std::int32_t*>(indices.data)[offset]
                          : static_cast<const Index*>(indices.data)[offset];
}

}  // namespace
}  // namespace torch_pypto
