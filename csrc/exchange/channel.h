// The messages with which the ranks of one process group open each exchange.
//
// A collective's sizes must be agreed before it starts, even between ranks that are out of step. So
// each message says how long the sender's next one will be: as long as the one that came after
// these two kinds of meeting last time. Small payloads ride in the message. If they lack room, all
// ranks meet again with enough. A large one is only announced, and gets a collective of its own.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "device/block_copy.h"

namespace tsg {

// Some rows for each of the other ranks, or from them, in the order of the ranks.
struct Payload {
  // How it travels. A payload on a device that another backend serves cannot ride.
  enum Way : uint8_t { kRides, kFollowsOnCpu, kFollowsOnGpu };

  int64_t label;
  int64_t type;   // the caller's code for it
  int64_t width;  // negative for a vector
  int64_t row_bytes;
  Way way;
  std::vector<int64_t> counts;         // for each rank, with 0 for this one
  const char* data = nullptr;          // of one that is sent
  std::vector<BlockCopy> pieces = {};  // of one that has ridden in: bytes, with `to` still null
};

class Channel {
 public:
  static constexpr int kNotes = 3;
  // Past this, copying and padding cost more than another collective.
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
  // Of the meeting under way.
  Greeting greeting_ = {};
  std::vector<Payload> payloads_;
  Rooms needed_;
  Rooms next_room_;
  bool lacks_room_ = false;
  bool is_repeated_ = false;
};

// Copies these bytes on the device.
void copy_bytes(const Context& context, const std::vector<BlockCopy>& copies);

}  // namespace tsg
