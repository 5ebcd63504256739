// What a family says about each of its ops.
#pragma once

#include <functional>
#include <vector>

#include "binding/arguments.h"

namespace torch_pypto {

// Turns a stage on, and reads its arguments. It runs once for a signature.
using Stage = void (*)(Arguments&, Call&);

// Checks index values at every call. It finds its arguments when it is made.
using IndexCheck = std::function<void(const Values&, CheckedIndices&)>;

struct Definition {
  const char* name;
  Kernel kernel;
  std::vector<Stage> stages;
  std::vector<IndexCheck (*)(Schema&)> index_checks = {};
};

// A paged cache, and the table of its pages.
struct Paged {
  Argument cache, table, query_starts;

  Paged(Schema& schema, const char* cache_name, const char* table_name = "block_table")
      : cache(schema[cache_name]),
        table(schema[table_name]),
        query_starts(schema["query_starts"]) {}

  CheckedPaging paging(const Values& values) const {
    return {cache.tensor(values), table.indices(values), query_starts.indices(values),
            values.tensor(0).shape[0]};
  }
};

// Of the cache that attention reads.
inline IndexCheck check_pages(Schema& schema, const char* cache) {
  return [paged = Paged(schema, cache), slots = schema["slots"], lengths = schema["lengths"],
          window = schema["window"],
          mask = schema["mask"]](const Values& values, CheckedIndices& checked) {
    const pybind11::handle width = window.object(values);
    checked.paging = paged.paging(values);
    checked.paging.read_slots(slots.indices(values));
    checked.paging.read_lengths(lengths.indices(values), width.is_none() ? 0 : width.cast<Index>(),
                                {mask.indices(values)});
  };
}

}  // namespace torch_pypto
