#include "batch/corrupt.h"

#include <algorithm>
#include <numeric>

#include "batch/random.h"

namespace vlfast::batch {
namespace {

constexpr int kReplaced = 3;

int answer_of(int round) { return 2 + 2 * round; }

template <class T>
T draw(std::vector<T>& pool, Random& random) {
  std::swap(pool[random.below(static_cast<int>(pool.size()))], pool.back());
  const T drawn = pool.back();
  pool.pop_back();
  return drawn;
}

// In these two, `sources` names the utterance that stands in each place.
void replace_answers(Ints& sources, std::vector<Question> pool, Random& random) {
  for (int i = 0; i < kReplaced && !pool.empty(); ++i) {
    const Question question = draw(pool, random);
    const int other = random.below(question.options - 1);
    sources[answer_of(question.round)] = question.first_option + other + (other >= question.answer);
  }
}

void jumble_answers(Ints& sources, int first, int last, Random& random) {
  const int start = first + random.below(last - first - 1);
  int order[] = {0, 1, 2};
  for (int turns = 1 + random.below(5); turns; --turns) std::next_permutation(order, order + 3);
  for (int i = 0; i < 3; ++i) sources[answer_of(start + i)] = answer_of(start + order[i]);
}

}  // namespace

Round corrupt_dialog(const Dialog& dialog, const std::vector<Question>& questions, bool jumbled,
                     uint64_t key, int copy, const RoundRules& rules) {
  const auto between = [&](int first, int last) {
    std::vector<Question> found;
    for (const Question& question : questions) {
      if (first <= question.round && question.round <= last) found.push_back(question);
    }
    return found;
  };
  Random random(key, Purpose::kCorruption, copy);
  std::vector<Question> ends = between(kLeastCorruptedRounds - 1, questions.back().round);
  const int last = draw(ends, random).round;
  const int first = std::max(last + 1 - rules.max_rounds, 0);

  Ints sources(answer_of(last) + 1);
  std::iota(sources.begin(), sources.end(), 0);
  if (jumbled) {
    jumble_answers(sources, first, last, random);
  } else {
    replace_answers(sources, between(first, last), random);
  }

  // A corrupted token goes through `build_round` complemented, so that its label survives any cut.
  Ints tokens, offsets{0};
  for (int place = 0; place <= answer_of(last); ++place) {
    const int source = sources[place];
    for (int i = dialog.offsets[source]; i < dialog.offsets[source + 1]; ++i) {
      tokens.push_back(source == place ? dialog.tokens[i] : ~dialog.tokens[i]);
    }
    offsets.push_back(static_cast<int32_t>(tokens.size()));
  }
  Round round =
      build_round({tokens.data(), offsets.data()}, {last, answer_of(last), 1, 0, key}, rules);
  for (Ints* part : {&round.context, &round.option_tokens}) {
    for (int32_t& token : *part) {
      round.labels.push_back(token < 0);
      if (token < 0) token = ~token;
    }
  }
  return round;
}

}  // namespace vlfast::batch
