// Dialogs with wrong or misplaced answers, for the inconsistency loss.
#pragma once

#include "batch/round.h"

namespace vlfast::batch {

constexpr int kLeastCorruptedRounds = 6;

// The dialog up to a random one of `questions` from its sixth round on, as a round whose only
// option is the last answer. `questions` ascend, and have true answers. Either three of their
// answers become other options, or with `jumbled` three neighbouring answers change order.
Round corrupt_dialog(const Dialog& dialog, const std::vector<Question>& questions, bool jumbled,
                     uint64_t key, int copy, const RoundRules& rules);

}  // namespace vlfast::batch
