#include <pybind11/stl.h>

#include <stdexcept>
#include <tuple>

#include "batch/pack.h"
#include "common/bindings.h"

namespace vlfast::batch {
namespace {

using namespace pybind11::literals;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// tokens, offsets, round, first option, options, answer, key
using Request = std::tuple<Array<int32_t>, Array<int32_t>, int, int, int, int, uint64_t>;

std::vector<Round> build_rounds(const std::vector<Request>& requests, int cls, int sep,
                                int max_rounds, int max_length, int max_context, int sample,
                                bool fit_answer) {
  require(max_rounds > 0 && max_length > max_context && max_context >= 0, "bad limits");
  const RoundRules rules{cls, sep, max_rounds, max_length, max_context, sample, fit_answer};
  py::gil_scoped_release released;
  std::vector<Round> rounds;
  for (const auto& [tokens, offsets, round, first_option, options, answer, key] : requests) {
    const int32_t *first = offsets.data(), *end = first + offsets.size();
    require(first != end && *first == 0 && std::is_sorted(first, end) && end[-1] <= tokens.size(),
            "the offsets do not describe the tokens");
    require(round >= 0 && 2 * int64_t{round} + 1 < first_option && options > 0 &&
                int64_t{first_option} + options < offsets.size(),
            "the round is not in the dialog");
    require(!sample || (answer >= 0 && answer < options), "the round has no true option");
    rounds.push_back(
        build_round({tokens.data(), first}, {round, first_option, options, answer, key}, rules));
  }
  return rounds;
}

Round round_of_tokens(Ints context, Ints segments, const std::vector<Ints>& options) {
  require(!context.empty() && context.size() == segments.size(), "bad context");
  for (const Ints& option : options) require(!option.empty(), "an option lacks its SEP");
  Round round;
  round.context = std::move(context);
  round.segments = std::move(segments);
  add_distinct_options(round, options);
  return round;
}

// One sequence, all in segment 0: a context whose only option is empty.
Round sentence(Ints tokens, uint64_t key) {
  require(!tokens.empty(), "a sentence lacks its CLS");
  Round round;
  round.segments.resize(tokens.size());
  round.context = std::move(tokens);
  round.key = key;
  add_distinct_options(round, {Ints()});
  return round;
}

py::dict stream_arrays(const Stream& stream) {
  return py::dict("groups"_a = to_array(stream.groups, 5), "kept"_a = to_array(stream.kept),
                  "pooled"_a = to_array(stream.pooled), "masked"_a = to_array(stream.masked),
                  "labels"_a = to_array(stream.labels));
}

// Each piece is: round, first option, end option, first region, regions.
py::dict pack_arrays(const std::vector<std::tuple<const Round*, int, int, int, int>>& fields,
                     bool shared, int cls, int sep, int mask, double token_rate, double region_rate,
                     int most_masked, int vocabulary, bool as_vilbert) {
  require(!as_vilbert || (vocabulary > 0 && !most_masked),
          "ViLBERT's masking needs a vocabulary, and takes no limit");
  require(most_masked == 0 || (most_masked > 0 && vocabulary > 0 && !shared),
          "BERT's masking needs a vocabulary and joint sequences");
  std::vector<Piece> pieces;
  for (const auto& [round, first, end, first_region, regions] : fields) {
    require(round && 0 <= first && first < end && end <= round->options() && regions >= 0,
            "the piece is not in its round");
    pieces.push_back({round, first, end, first_region, regions});
  }
  Packed out;
  {
    py::gil_scoped_release released;
    out = pack(pieces, {shared, cls, sep, mask, token_rate, region_rate, most_masked, vocabulary,
                        as_vilbert});
  }
  return py::dict(
      "text"_a = stream_arrays(out.text), "vision"_a = stream_arrays(out.vision),
      "tokens"_a = to_array(out.tokens), "segments"_a = to_array(out.segments),
      "positions"_a = to_array(out.positions), "own"_a = to_array(out.own, 2),
      "context_rows"_a = to_array(out.context_rows), "sources"_a = to_array(out.sources),
      "option_images"_a = to_array(out.option_images), "zeroed"_a = to_array(out.zeroed));
}

const Binding binding([](py::module_& module) {
  py::class_<Round> round(module, "Round");
  round.def(py::init(&round_of_tokens), "context"_a, "segments"_a, "options"_a);
  round.def_static("sentence", &sentence, "tokens"_a, "key"_a = 0);
  round.def_readwrite("key", &Round::key);
  for (auto [name, member] : {std::pair{"context", &Round::context},
                              {"option_offsets", &Round::option_offsets},
                              {"option_ids", &Round::option_ids},
                              {"slots", &Round::slots}}) {
    round.def_property_readonly(
        name, [field = member](const Round& self) { return to_array(self.*field); });
  }
  module.def("build_rounds", &build_rounds, "requests"_a, "cls"_a, "sep"_a, "max_rounds"_a,
             "max_length"_a, "max_context"_a, "sample"_a, "fit_answer"_a);
  module.def("pack_rounds", &pack_arrays, "pieces"_a, "shared"_a, "cls"_a, "sep"_a, "mask"_a,
             "token_rate"_a, "region_rate"_a, "most_masked"_a = 0, "vocabulary"_a = 0,
             "as_vilbert"_a = false);
});

}  // namespace
}  // namespace vlfast::batch
