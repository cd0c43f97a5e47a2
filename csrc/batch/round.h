// From a tokenised dialog to one round's context and options.
#pragma once

#include <cstdint>
#include <vector>

namespace vlfast::batch {

using Ints = std::vector<int32_t>;

// Utterance u is tokens[offsets[u] .. offsets[u + 1]): the caption, Q1, A1, ..., then options.
struct Dialog {
  const int32_t* tokens;
  const int32_t* offsets;

  int length(int utterance) const { return offsets[utterance + 1] - offsets[utterance]; }
};

struct Question {
  int round;         // from 0
  int first_option;  // an utterance
  int options;
  int answer;    // among the options; only sampling reads it
  uint64_t key;  // seeds every random choice about this round
};

struct RoundRules {
  int cls, sep;
  int max_rounds;   // counts the caption and the current round
  int max_length;   // of the context and one option
  int max_context;  // a fixed limit, or 0 to leave just enough room for the longest option
  int sample;       // the true option and this many in all, or 0 for each distinct option once
  bool fit_answer;  // leave room for the true answer only, and sample options that fit
};

struct Round {
  Ints context, segments;  // CLS ... SEP
  Ints option_tokens;      // each option ends in its SEP
  Ints option_offsets{0};
  Ints option_ids;  // each stored option's index in file order
  Ints slots;       // unless sampled: for each option in file order, the stored one that scores it
  Ints labels;      // of a corrupted dialog: per token of the context and its one option, 0 or 1
  uint64_t key = 0;

  int options() const { return static_cast<int>(option_ids.size()); }
};

Round build_round(const Dialog& dialog, const Question& question, const RoundRules& rules);

// Stores each distinct option once, so that equal options tie exactly.
void add_distinct_options(Round& round, const std::vector<Ints>& options);

}  // namespace vlfast::batch
