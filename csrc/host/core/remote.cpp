// Stores into other blocks. One that signals a barrier lands when that barrier is waited on.
#include <cstring>

#include "../cluster.h"
#include "machine.h"

namespace ts {

using namespace host;

// Until it lands, the word is NaN: whoever reads it too early, or too late, gets a wrong answer.
void send_word(uint* dst, uint word, uint64_t* barrier, int rank) {
  const int offset = shared_offset(dst, sizeof word, sizeof word, "send_word");
  if (cluster->launch->cluster_size == 1) fault(*self, "send_word needs a cluster of several blocks.");
  Block& target = running_peer(rank, "send_word");
  Mbarrier* const state = &find_mbarrier(barrier, target, "send_word");
  memset(target.shared + offset, kPoison, sizeof word);
  ++target.words_in_flight;
  const auto finish = [sender = self, offset, word, state] {
    memcpy(state->block->shared + offset, &word, sizeof word);
    --state->block->words_in_flight;
    count_bytes(*sender, *state, -int(sizeof word));
  };
  cluster->late_work.push_back({rank, state, finish});
}

}  // namespace ts
