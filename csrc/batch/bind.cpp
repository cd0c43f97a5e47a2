#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <tuple>

#include "batch/corrupt.h"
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

RoundRules checked(const RoundRules& rules) {
  require(rules.max_rounds > 0 && rules.max_length > rules.max_context && rules.max_context >= 0,
          "bad limits");
  return rules;
}

Dialog checked(const Array<int32_t>& tokens, const Array<int32_t>& offsets) {
  const int32_t *first = offsets.data(), *end = first + offsets.size();
  require(first != end && *first == 0 && std::is_sorted(first, end) && end[-1] <= tokens.size(),
          "the offsets do not describe the tokens");
  return {tokens.data(), first};
}

Question checked(const Question& question, const Array<int32_t>& offsets, bool answered) {
  const auto [round, first_option, options, answer, key] = question;
  require(round >= 0 && 2 * int64_t{round} + 1 < first_option && options > 0 &&
              int64_t{first_option} + options < offsets.size(),
          "the round is not in the dialog");
  require(!answered || (answer >= 0 && answer < options), "the round has no true option");
  return question;
}

std::vector<Round> build_rounds(const std::vector<Request>& requests, int cls, int sep,
                                int max_rounds, int max_length, int max_context, int sample,
                                bool fit_answer) {
  const RoundRules rules =
      checked(RoundRules{cls, sep, max_rounds, max_length, max_context, sample, fit_answer});
  py::gil_scoped_release released;
  std::vector<Round> rounds;
  for (const auto& [tokens, offsets, round, first_option, options, answer, key] : requests) {
    const Dialog dialog = checked(tokens, offsets);
    const Question question = checked({round, first_option, options, answer, key}, offsets, sample);
    rounds.push_back(build_round(dialog, question, rules));
  }
  return rounds;
}

// tokens, offsets, the answered rounds as (round, first option, options, answer), key
using WholeDialog =
    std::tuple<Array<int32_t>, Array<int32_t>, std::vector<std::array<int, 4>>, uint64_t>;

std::vector<Round> corrupt_dialogs(const std::vector<WholeDialog>& requests, bool jumbled,
                                   int copies, int cls, int sep, int max_rounds, int max_length,
                                   int max_context) {
  const RoundRules rules =
      checked(RoundRules{cls, sep, max_rounds, max_length, max_context, 0, false});
  py::gil_scoped_release released;
  std::vector<Round> rounds;
  for (const auto& [tokens, offsets, answered, key] : requests) {
    const Dialog dialog = checked(tokens, offsets);
    std::vector<Question> questions;
    for (const auto& [round, first_option, options, answer] : answered) {
      require(options > 1 && (questions.empty() || questions.back().round < round),
              "the rounds must ascend, and have other options");
      questions.push_back(checked({round, first_option, options, answer, key}, offsets, true));
    }
    require(!questions.empty() &&
                std::min(questions.back().round + 1, max_rounds) >= kLeastCorruptedRounds,
            "too few rounds to corrupt");
    for (int copy = 0; copy < copies; ++copy) {
      rounds.push_back(corrupt_dialog(dialog, questions, jumbled, key, copy, rules));
    }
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
                     int most_masked, int vocabulary, bool as_vilbert, bool predict_words) {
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
                        as_vilbert, predict_words});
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
  module.attr("LEAST_CORRUPTED_ROUNDS") = kLeastCorruptedRounds;
  module.def("corrupt_dialogs", &corrupt_dialogs, "requests"_a, "jumbled"_a, "copies"_a, "cls"_a,
             "sep"_a, "max_rounds"_a, "max_length"_a, "max_context"_a);
  module.def("pack_rounds", &pack_arrays, "pieces"_a, "shared"_a, "cls"_a, "sep"_a, "mask"_a,
             "token_rate"_a, "region_rate"_a, "most_masked"_a = 0, "vocabulary"_a = 0,
             "as_vilbert"_a = false, "predict_words"_a = true);
});

}  // namespace
}  // namespace vlfast::batch
