#include "exchange/channel.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "core/error.h"
#include "device/device.h"
#include "device/host_reads.h"

namespace tsg {
namespace {

// A message is a header, an entry for each payload, the rows of the payloads that ride to the
// host, those of the other inline payloads, and zero padding to a whole word.
struct MessageHeader {
  int64_t tag;
  int32_t has_failed;
  int32_t lacks_room;
  int64_t needed;  // the room to have if the ranks must meet again
  int64_t next_room;
  int64_t entries;
  int64_t host_bytes;  // of the payloads that ride to the host
  std::array<int64_t, Channel::kNotes> notes;
};

struct MessageEntry {
  int64_t label;
  int64_t width;
  int64_t row_bytes;
  int64_t rows;
  int32_t type;
  int32_t way;

  int64_t riding_bytes() const { return Payload::rides(Payload::Way(way)) ? rows * row_bytes : 0; }
};

constexpr int64_t kWordBytes = sizeof(int64_t);
constexpr int64_t kHeaderBytes = sizeof(MessageHeader);
constexpr int64_t kEntryBytes = sizeof(MessageEntry);

MessageEntry entry_for(const Payload& payload, int64_t rank) {
  return {payload.label,        payload.width,         payload.row_bytes,
          payload.counts[rank], int32_t(payload.type), int32_t(payload.way)};
}

std::vector<int64_t> with_headers(std::vector<int64_t> rooms) {
  std::ranges::for_each(rooms, [](int64_t& room) { room += kHeaderBytes; });
  return rooms;
}

int64_t host_bytes_for(const std::vector<Payload>& payloads, int64_t rank) {
  int64_t bytes = 0;
  for (const Payload& payload : payloads) {
    bytes += payload.way == Payload::kRidesToHost ? entry_for(payload, rank).riding_bytes() : 0;
  }
  return bytes;
}

void read_start(HostReads& reads, std::vector<int64_t>& start, const char* message, int64_t bytes) {
  start.resize(divide_up(bytes, kWordBytes));
  reads.add(start.data(), reinterpret_cast<const int64_t*>(message), std::ssize(start));
}

// `start` is the host's copy of the start of `message`.
void take_entries(const char* start, const char* message, int64_t count, int64_t rank,
                  int64_t ranks, std::map<int64_t, Payload>& arrived) {
  int64_t at = kHeaderBytes + count * kEntryBytes;
  for (int64_t i = 0; i < count; ++i) {
    MessageEntry entry{};
    memcpy(&entry, start + kHeaderBytes + i * kEntryBytes, kEntryBytes);
    const auto way = Payload::Way(entry.way);
    const Payload first{entry.label,     entry.type, entry.width,
                        entry.row_bytes, way,        std::vector<int64_t>(ranks)};
    Payload& payload = arrived.try_emplace(entry.label, first).first->second;
    // If any rank sends this payload in a separate collective, all ranks must.
    payload.way = larger(payload.way, way);
    payload.counts[rank] = entry.rows;
    const char* rows = (way == Payload::kRidesToHost ? start : message) + at;
    payload.pieces.push_back({nullptr, rows, entry.riding_bytes()});
    at += entry.riding_bytes();
  }
}

}  // namespace

void copy_bytes(const Context& context, const std::vector<BlockCopy>& copies) {
  if (waits_to_read()) {
    uintptr_t low_bits = sizeof(int64_t);
    for (const BlockCopy& copy : copies) {
      low_bits |= uintptr_t(copy.to) | uintptr_t(copy.from) | uintptr_t(copy.elements);
    }
    const auto word_bytes = int64_t(low_bits & -low_bits);  // the widest that suits all the copies
    std::vector<BlockCopy> in_words = copies;
    for (BlockCopy& copy : in_words) {
      copy.elements /= word_bytes;
    }
    return copy_blocks(context, in_words, word_bytes);
  }
  for (const BlockCopy& copy : copies) {
    if (copy.elements > 0) {
      copy.from == nullptr ? memset(copy.to, 0, copy.elements)
                           : memcpy(copy.to, copy.from, copy.elements);
    }
  }
}

Channel::Channel(int64_t rank, int64_t size) : rank_(rank), room_(size), their_room_(size) {}

std::vector<int64_t> Channel::sent_bytes() const {
  return with_headers(room_);
}

std::vector<int64_t> Channel::received_bytes() const {
  return with_headers(their_room_);
}

// Records the sizes that this meeting needs, and returns the predicted sizes for the next meeting.
// A prediction has 1/16 to spare, and shrinks by at most 1/64 each time.
Channel::Rooms Channel::predict_next_room() {
  if (payloads_.empty()) {
    expected_.erase(recent_tags_);
  } else {
    Rooms& rooms = expected_.try_emplace(recent_tags_, size()).first->second;
    for (int64_t rank = 0; rank < size(); ++rank) {
      const int64_t room =
          larger(needed_[rank] + needed_[rank] / 16, rooms[rank] - rooms[rank] / 64);
      rooms[rank] = divide_up(room, kWordBytes) * kWordBytes;
    }
  }
  recent_tags_ = {recent_tags_.second, greeting_.tag};
  const auto known = expected_.find(recent_tags_);
  return known == expected_.end() ? Rooms(size()) : known->second;
}

void Channel::plan(const Greeting& greeting, std::vector<Payload> payloads) {
  greeting_ = greeting;
  payloads_ = std::move(payloads);
  std::ranges::stable_partition(
      payloads_, [](const Payload& payload) { return payload.way == Payload::kRidesToHost; });
  needed_.assign(size(), 0);
  for (int64_t rank = 0; rank < size(); ++rank) {
    for (const Payload& payload : payloads_) {
      needed_[rank] += kEntryBytes + entry_for(payload, rank).riding_bytes();
    }
    needed_[rank] = divide_up(needed_[rank], kWordBytes) * kWordBytes;
  }
  room_[rank_] = their_room_[rank_] = needed_[rank_];
  lacks_room_ = !std::ranges::equal(needed_, room_, std::less_equal());
  if (!std::exchange(is_repeated_, false)) {
    next_room_ = predict_next_room();
  }
}

void Channel::write(const Context& context, char* messages) const {
  const int64_t count = lacks_room_ ? 0 : std::ssize(payloads_);
  const int64_t start_bytes = kHeaderBytes + count * kEntryBytes;
  const auto staged = context.scratch<char>(size() * start_bytes);
  std::vector<char> starts(size() * start_bytes);
  std::vector<const char*> next_rows(count);
  std::transform(payloads_.begin(), payloads_.begin() + count, next_rows.begin(),
                 [](const Payload& payload) { return payload.data; });
  std::vector<BlockCopy> copies;
  const auto append = [&](const void* from, int64_t bytes) {
    copies.push_back({std::exchange(messages, messages + bytes), from, bytes});
  };
  for (int64_t rank = 0; rank < size(); ++rank) {
    const char* end = messages + kHeaderBytes + room_[rank];
    const MessageHeader header{greeting_.tag,
                               greeting_.has_failed ? 1 : 0,
                               lacks_room_ ? 1 : 0,
                               needed_[rank],
                               next_room_[rank],
                               count,
                               lacks_room_ ? 0 : host_bytes_for(payloads_, rank),
                               greeting_.notes};
    memcpy(&starts[rank * start_bytes], &header, kHeaderBytes);
    const char* start = staged.get() + rank * start_bytes;
    constexpr int64_t kLastNote = kHeaderBytes - sizeof(int64_t);
    append(start, kLastNote);
    const void* last_note = greeting_.last_note;
    append(last_note != nullptr ? last_note : start + kLastNote, sizeof(int64_t));
    append(start + kHeaderBytes, count * kEntryBytes);
    for (int64_t i = 0; i < count; ++i) {
      const MessageEntry entry = entry_for(payloads_[i], rank);
      memcpy(&starts[rank * start_bytes + kHeaderBytes + i * kEntryBytes], &entry, kEntryBytes);
      append(std::exchange(next_rows[i], next_rows[i] + entry.riding_bytes()),
             entry.riding_bytes());
    }
    append(nullptr, end - messages);
  }
  send_to_device(context, staged.get(), starts.data(), std::ssize(starts));
  copy_bytes(context, copies);
}

Channel::Meeting Channel::read(const Context& context, const char* messages) {
  const std::vector<int64_t> sizes = received_bytes();
  Meeting meeting{kAgreed, {}, {}, std::vector<std::vector<int64_t>>(size())};
  auto& starts = meeting.starts;
  // This many bytes usually hold all that the host needs of a message. If not, it reads again.
  const int64_t usual = kHeaderBytes + 32 * kEntryBytes + host_bytes_for(payloads_, rank_);
  HostReads reads(context);
  for (int64_t rank = 0, at = 0; rank < size(); at += sizes[rank++]) {
    read_start(reads, starts[rank], messages + at, smaller(sizes[rank], usual));
  }
  reads.finish();
  std::vector<MessageHeader> headers(size());
  for (int64_t rank = 0; rank < size(); ++rank) {
    MessageHeader& header = headers[rank];
    memcpy(&header, starts[rank].data(), kHeaderBytes);
    meeting.notes.insert(meeting.notes.end(), header.notes.begin(), header.notes.end());
    if (header.tag != greeting_.tag || header.has_failed != 0) {
      meeting.verdict = kDisagreed;
    } else if (header.lacks_room != 0 && meeting.verdict == kAgreed) {
      meeting.verdict = kMeetAgain;
    }
  }
  is_repeated_ = meeting.verdict == kMeetAgain;
  room_ = is_repeated_ ? needed_ : next_room_;
  std::ranges::transform(headers, their_room_.begin(),
                         is_repeated_ ? &MessageHeader::needed : &MessageHeader::next_room);
  std::map<int64_t, Payload> arrived;
  for (int64_t rank = 0; meeting.verdict == kAgreed && rank < size(); messages += sizes[rank++]) {
    const int64_t count = headers[rank].entries;
    const int64_t host_bytes = headers[rank].host_bytes;
    const int64_t room = sizes[rank] - kHeaderBytes;
    require(count >= 0 && count <= room / kEntryBytes && host_bytes >= 0 &&
                host_bytes <= room - count * kEntryBytes,
            "rank ", rank,
            " has sent a garbled message; all ranks must run one release of torch_sparsegrad");
    if (const int64_t bytes = kHeaderBytes + count * kEntryBytes + host_bytes;
        bytes > std::ssize(starts[rank]) * kWordBytes) {
      read_start(reads, starts[rank], messages, bytes);
      reads.finish();
    }
    const auto* start = reinterpret_cast<const char*>(starts[rank].data());
    take_entries(start, messages, count, rank, size(), arrived);
  }
  for (auto& [label, payload] : arrived) {
    meeting.arrived.push_back(std::move(payload));
  }
  return meeting;
}

}  // namespace tsg
