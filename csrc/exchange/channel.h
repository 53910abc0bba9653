// The messages with which the ranks of one process group open each exchange.
//
// A *meeting* is one all-to-all of these messages. A collective's sizes must be agreed before it
// starts, even between ranks that are out of step. So each message announces the size of the
// sender's next message, predicted from what followed the same two tags before. Small payloads
// *ride* inline in the message. If they do not fit, all ranks meet again with enough room. A large
// payload is only announced, and *follows* in a collective of its own.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "device/block_copy.h"

namespace tsg {

// Rows that are sent to the other ranks or received from them, in rank order.
struct Payload {
  // How the payload travels. It cannot ride if its device uses another backend than the messages.
  // With kRidesToHost the receiver reads it in the header's wait, so that it costs a GPU no other.
  enum Way : uint8_t { kRidesToHost, kRides, kFollowsOnCpu, kFollowsOnGpu };

  int64_t label;
  int64_t type;   // the caller's code for the element type
  int64_t width;  // negative for a vector
  int64_t row_bytes;
  Way way;
  std::vector<int64_t> counts;  // for each rank
  const char* data = nullptr;   // the rows, when sending
  // When received inline: each rank's bytes in the messages, with `to` still null.
  std::vector<BlockCopy> pieces = {};

  static bool rides(Way way) { return way <= kRides; }
};

class Channel {
 public:
  static constexpr int kNotes = 3;
  // For a larger payload, copying and padding cost more than another collective.
  static constexpr int64_t kMostRidingBytes = 1 << 20;

  enum Verdict : uint8_t { kAgreed, kDisagreed, kMeetAgain };

  struct Greeting {
    int64_t tag;  // what the rank is doing
    bool has_failed;
    std::array<int64_t, kNotes> notes;
    const int64_t* last_note;  // on the device. If it is not null, it replaces the last note
  };

  struct Meeting {
    Verdict verdict;
    std::vector<int64_t> notes;    // rank by rank
    std::vector<Payload> arrived;  // by label, with every label that any rank has sent
    // The host's copy of the start of each message, which holds the payloads that ride to the host.
    std::vector<std::vector<int64_t>> starts;
  };

  Channel(int64_t rank, int64_t size);

  // The three steps of a meeting. `plan` fixes the sizes, and the collective follows `write`.
  void plan(const Greeting& greeting, std::vector<Payload> payloads);
  void write(const Context& context, char* messages) const;
  Meeting read(const Context& context, const char* messages);  // on CUDA it waits for the stream

  int64_t rank() const { return rank_; }
  int64_t size() const { return std::ssize(room_); }
  std::vector<int64_t> sent_bytes() const;
  std::vector<int64_t> received_bytes() const;

  char byte = 0;

 private:
  using Rooms = std::vector<int64_t>;  // for each rank, the bytes beyond the header

  Rooms predict_next_room();

  int64_t rank_;
  Rooms room_;
  Rooms their_room_;
  std::pair<int64_t, int64_t> recent_tags_;
  std::map<std::pair<int64_t, int64_t>, Rooms> expected_;
  // The state of the current meeting.
  Greeting greeting_ = {};
  std::vector<Payload> payloads_;
  Rooms needed_;
  Rooms next_room_;
  bool lacks_room_ = false;
  bool is_repeated_ = false;
};

// Runs the copies on the device. Their `elements` count bytes.
void copy_bytes(const Context& context, const std::vector<BlockCopy>& copies);

}  // namespace tsg
