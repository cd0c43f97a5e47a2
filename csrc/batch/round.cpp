#include "batch/round.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "batch/random.h"

namespace vlfast::batch {
namespace {

constexpr int kQuestionSegment = 0, kAnswerSegment = 1;  // the caption counts as an answer

Ints utterance(const Dialog& dialog, int index, int most, int sep) {
  const int32_t* first = dialog.tokens + dialog.offsets[index];
  const int length = std::min(dialog.length(index), most);
  Ints tokens(length + 1, sep);
  std::copy_n(first, length, tokens.begin());
  return tokens;
}

void add_option(Round& round, const Ints& tokens, int id) {
  round.option_tokens.insert(round.option_tokens.end(), tokens.begin(), tokens.end());
  round.option_offsets.push_back(static_cast<int32_t>(round.option_tokens.size()));
  round.option_ids.push_back(id);
}

// Drops the oldest question and answer pairs until `limit` is met, then applies the round limit.
// If the caption and question alone pass `hard_limit`, their ends are cut, the caption's first.
void add_context(Round& round, const Dialog& dialog, int current, int limit, int hard_limit,
                 const RoundRules& rules) {
  const int question = 1 + 2 * current;
  int length = 1;
  for (int u = 0; u <= question; ++u) length += dialog.length(u) + 1;
  int first = 0;
  for (; first < current && length > limit; ++first) {
    length -= dialog.length(1 + 2 * first) + dialog.length(2 + 2 * first) + 2;
  }
  const bool has_caption = current - first + 1 < rules.max_rounds;
  first = std::max(first, current + 1 - rules.max_rounds);

  const int excess = std::max(length - hard_limit, 0);
  const int caption_cut = std::min(excess, dialog.length(0));
  auto append = [&](int index, int cut) {
    const Ints tokens = utterance(dialog, index, dialog.length(index) - cut, rules.sep);
    round.context.insert(round.context.end(), tokens.begin(), tokens.end());
    round.segments.resize(round.context.size(), index % 2 ? kQuestionSegment : kAnswerSegment);
  };
  round.context.push_back(rules.cls);  // takes the segment of the first utterance
  if (has_caption) append(0, caption_cut);
  for (int u = 1 + 2 * first; u < question; ++u) append(u, 0);
  append(question, std::min(excess - caption_cut, dialog.length(question)));
}

// The true option, then others without replacement. Those that do not fit are the last resort,
// and are cut to the true option's length.
void add_sampled_options(Round& round, const Dialog& dialog, const Question& question, int room,
                         const RoundRules& rules) {
  const int first = question.first_option;
  Ints fitting, too_long;
  for (int id = 0; id < question.options; ++id) {
    const bool fits = !rules.fit_answer || dialog.length(first + id) <= room;
    if (id != question.answer) (fits ? fitting : too_long).push_back(id);
  }
  add_option(round, utterance(dialog, first + question.answer, room, rules.sep), question.answer);
  const int answer_length = round.option_offsets[1] - 1;

  Random random(question.key, Purpose::kOptions);
  while (round.options() < std::min(rules.sample, question.options)) {
    const int most = fitting.empty() ? answer_length : room;
    Ints& pool = fitting.empty() ? too_long : fitting;
    std::swap(pool[random.below(static_cast<int>(pool.size()))], pool.back());
    add_option(round, utterance(dialog, first + pool.back(), most, rules.sep), pool.back());
    pool.pop_back();
  }
}

}  // namespace

void add_distinct_options(Round& round, const std::vector<Ints>& options) {
  std::unordered_map<std::string_view, int> stored(options.size());
  for (const Ints& tokens : options) {
    const std::string_view bytes(reinterpret_cast<const char*>(tokens.data()),
                                 tokens.size() * sizeof(int32_t));
    const auto [entry, is_new] = stored.try_emplace(bytes, round.options());
    if (is_new) add_option(round, tokens, static_cast<int>(round.slots.size()));
    round.slots.push_back(entry->second);
  }
}

Round build_round(const Dialog& dialog, const Question& question, const RoundRules& rules) {
  const int first = question.first_option;
  int reserve = 0;
  for (int id = 0; id < question.options; ++id) {
    if (!rules.fit_answer || id == question.answer) {
      reserve = std::max(reserve, dialog.length(first + id) + 1);
    }
  }
  // A huge option is cut rather than left to push the question out.
  const int limit = rules.max_context ? rules.max_context : rules.max_length - reserve;
  const int hard_limit = rules.max_context ? limit : std::max(limit, rules.max_length / 2);

  Round round;
  round.key = question.key;
  add_context(round, dialog, question.round, limit, hard_limit, rules);
  const int room = std::max(rules.max_length - static_cast<int>(round.context.size()) - 1, 0);
  if (rules.sample) {
    add_sampled_options(round, dialog, question, room, rules);
    return round;
  }
  std::vector<Ints> options;
  for (int id = 0; id < question.options; ++id) {
    options.push_back(utterance(dialog, first + id, room, rules.sep));
  }
  add_distinct_options(round, options);
  return round;
}

}  // namespace vlfast::batch
