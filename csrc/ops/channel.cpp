// Packs and unpacks what ranks send each other. torch_sparsegrad/_ranks runs the collectives.
#include "exchange/channel.h"

#include <numeric>
#include <utility>

#include "ops/handles.h"
#include "ops/register.h"

namespace tsg {
namespace {

using Numbers = std::vector<int64_t>;

int64_t total_of(const Numbers& counts) {
  return std::reduce(counts.begin(), counts.end());
}

int64_t bytes_a_row(const Tensor& tensor) {
  return (tensor.dim() > 1 ? tensor.size(1) : 1) * int64_t(tensor.element_size());
}

void require_rows(Name name, const Tensor& tensor, const Numbers& counts) {
  require(tensor.dim() == 1 || tensor.dim() == 2, name, " must be a vector or a matrix");
  int64_t left = tensor.size(0);
  for (const int64_t count : counts) {
    require_count("a count of rows", count, left);
    left -= count;
  }
}

Tensor make_channel(int64_t rank, int64_t size) {
  require_shards(size);
  require_count("rank", rank, size - 1);
  return Handles<Channel>::give(std::make_shared<Channel>(rank, size));
}

// Packs this rank's messages. `greeting` has the tag, whether this rank has failed, and the notes.
// `described` has, for each payload: its label, its Payload::Way if it is small and if it is
// large, and its counts. A payload that never rides has no rows in `values`. Returns the
// messages, a buffer for the other ranks' messages, and the sizes of both by rank.
std::tuple<Tensor, Tensor, Numbers, Numbers> write_messages(
    const Tensor& handle, const Tensor& like, const Numbers& greeting,
    const OptionalTensor& last_note, const Tensors& values, const Numbers& described) {
  Channel& channel = Handles<Channel>::find("channel", handle);
  Call call("like", like);
  const int64_t fields = 3 + channel.size();
  require_length("greeting", greeting.size(), 2 + Channel::kNotes);
  require_length("described", described.size(), values.size() * fields);
  std::vector<Payload> payloads;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t* own = described.data() + i * fields;
    const Numbers counts(own + 3, own + fields);
    const Tensor rows = call.contiguous({"values", i}, values[i]);
    require_count("a payload's way", own[1], Payload::kFollowsOnGpu);
    require_count("a large payload's way", own[2], Payload::kFollowsOnGpu);
    require_rows({"values", i}, rows, Payload::rides(Payload::Way(own[1])) ? counts : Numbers());
    const bool is_small = total_of(counts) * bytes_a_row(rows) <= Channel::kMostRidingBytes;
    payloads.push_back({own[0], int64_t(rows.scalar_type()), rows.dim() > 1 ? rows.size(1) : -1,
                        bytes_a_row(rows), Payload::Way(own[is_small ? 1 : 2]), counts,
                        static_cast<const char*>(rows.const_data_ptr())});
  }
  const int64_t* note = nullptr;
  if (last_note) {
    require_type("last_note", *last_note, ScalarType::Long);
    require_shape("last_note", *last_note, {1});
    note = static_cast<const int64_t*>(call.indices("last_note", *last_note).data);
  }
  channel.plan({greeting[0], greeting[1] != 0, {greeting[2], greeting[3], greeting[4]}, note},
               std::move(payloads));
  const Tensor sent = call.empty({total_of(channel.sent_bytes())}, ScalarType::Byte);
  channel.write(call, static_cast<char*>(sent.mutable_data_ptr()));
  return {sent, call.empty({total_of(channel.received_bytes())}, ScalarType::Byte),
          channel.sent_bytes(), channel.received_bytes()};
}

// Unpacks the received messages. Returns the verdict, each rank's notes, the payloads, and each
// payload's label, way and counts. A payload that follows in its own collective has no rows yet.
std::tuple<int64_t, Numbers, Tensors, Numbers> read_messages(const Tensor& handle,
                                                             const Tensor& messages) {
  Channel& channel = Handles<Channel>::find("channel", handle);
  Call call("messages", messages);
  require_type("messages", messages, ScalarType::Byte);
  require_shape("messages", messages, {total_of(channel.received_bytes())});
  const Tensor bytes = call.contiguous("messages", messages);
  Channel::Meeting meeting = channel.read(call, static_cast<const char*>(bytes.const_data_ptr()));
  Tensors values;
  Numbers described;
  std::vector<BlockCopy> copies;
  for (const Payload& payload : meeting.arrived) {
    const bool has_ridden = Payload::rides(payload.way);
    const bool on_host = payload.way == Payload::kRidesToHost;
    const int64_t rows = has_ridden ? total_of(payload.counts) : 0;
    const Shape shape = payload.width < 0 ? Shape{rows} : Shape{rows, payload.width};
    const Tensor& own = values.emplace_back(call.empty(shape, ScalarType(payload.type), on_host));
    auto* next = static_cast<char*>(own.mutable_data_ptr());
    for (size_t i = 0; has_ridden && i < payload.pieces.size(); ++i) {
      const BlockCopy& piece = payload.pieces[i];
      if (on_host) {
        std::copy_n(static_cast<const char*>(piece.from), piece.elements, next);
      } else {
        copies.push_back({next, piece.from, piece.elements});
      }
      next += piece.elements;
    }
    described.insert(described.end(), {payload.label, int64_t{payload.way}});
    described.insert(described.end(), payload.counts.begin(), payload.counts.end());
  }
  copy_bytes(call, copies);
  return {int64_t{meeting.verdict}, meeting.notes, values, described};
}

// `counts` has each part's rows for each rank. In `bytes`, the parts' rows for one rank lie
// together.
std::vector<BlockCopy> copies_into(char* bytes, const Tensors& parts, const Numbers& counts) {
  const size_t ranks = counts.size() / parts.size();
  std::vector<int64_t> done(parts.size());
  std::vector<BlockCopy> copies;
  for (size_t rank = 0; rank < ranks; ++rank) {
    for (size_t i = 0; i < parts.size(); ++i) {
      const int64_t size = counts[i * ranks + rank] * bytes_a_row(parts[i]);
      const char* rows = static_cast<const char*>(parts[i].const_data_ptr()) + done[i];
      copies.push_back({std::exchange(bytes, bytes + size), rows, size});
      done[i] += size;
    }
  }
  return copies;
}

// Checks the parts, and returns the bytes that each rank has of them.
Numbers bytes_by_rank(const Call& call, const Tensors& parts, const Numbers& counts) {
  const size_t ranks = counts.size() / parts.size();
  require_length("counts", counts.size(), ranks * parts.size());
  Numbers sizes(ranks);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Name name("parts", int64_t(i));
    call.require_usable(name, parts[i]);
    require(parts[i].is_contiguous(), name, " is not contiguous");
    const auto own = counts.begin() + int64_t(i * ranks);
    require_rows(name, parts[i], Numbers(own, own + int64_t(ranks)));
    for (size_t rank = 0; rank < ranks; ++rank) {
      sizes[rank] += counts[i * ranks + rank] * bytes_a_row(parts[i]);
    }
  }
  return sizes;
}

// Packs several tensors' rows into one buffer for a collective, and returns it with its bytes for
// each rank. Without `fills`, the buffer is left uninitialised, to receive into.
std::tuple<Tensor, Numbers> join_rows(const Tensors& parts, const Numbers& counts, bool fills) {
  require(!parts.empty(), "parts is empty");
  const Call call({"parts", 0}, parts[0]);
  const Numbers sizes = bytes_by_rank(call, parts, counts);
  const Tensor bytes = call.empty({total_of(sizes)}, ScalarType::Byte);
  if (fills) {
    copy_bytes(call, copies_into(static_cast<char*>(bytes.mutable_data_ptr()), parts, counts));
  }
  return {bytes, sizes};
}

void separate_rows(const Tensors& parts, const Numbers& counts, const Tensor& bytes) {
  require(!parts.empty(), "parts is empty");
  Call call("bytes", bytes);
  require_type("bytes", bytes, ScalarType::Byte);
  require_shape("bytes", bytes, {total_of(bytes_by_rank(call, parts, counts))});
  auto* joined = static_cast<char*>(call.contiguous("bytes", bytes).mutable_data_ptr());
  std::vector<BlockCopy> copies = copies_into(joined, parts, counts);
  for (BlockCopy& copy : copies) {
    copy = {const_cast<void*>(copy.from), copy.to, copy.elements};
  }
  copy_bytes(call, copies);
}

template <class Library>
void define_channel(Library& library) {
  library.def("make_channel(int rank, int size) -> Tensor");
  library.def(
      "write_messages(Tensor channel, Tensor like, int[] greeting, Tensor? last_note, "
      "Tensor[] values, int[] described) -> (Tensor, Tensor, int[], int[])");
  library.def("read_messages(Tensor channel, Tensor messages) -> (int, int[], Tensor[], int[])");
  library.def("join_rows(Tensor[] parts, int[] counts, bool fills) -> (Tensor, int[])");
  library.def("separate_rows(Tensor(a!)[] parts, int[] counts, Tensor bytes) -> ()");
}

template <class Library>
void implement_channel(Library& library) {
  const char* name = "a message between ranks";
  implement<make_channel>(library, "make_channel", name);
  implement<write_messages>(library, "write_messages", name);
  implement<read_messages>(library, "read_messages", name);
  implement<join_rows>(library, "join_rows", name);
  implement<separate_rows>(library, "separate_rows", name);
}

}  // namespace

// Each device's library has its own copy of these ops, because Python chooses the device on which
// the messages are packed.
TSG_DEVICE_SERVICES(define_channel, implement_channel)

}  // namespace tsg
