// Reads stretches of files into one buffer and checks every page that they touch, without the GIL.
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <stdexcept>

#include "common/bindings.h"
#include "spans/checksum.h"

namespace vlfast::spans {
namespace {

struct Span {
  int64_t descriptor, file_size;
  int64_t first_page;           // the file's, among the checksums
  int64_t offset, size, place;  // `place` is the offset in the buffer
};
constexpr py::ssize_t kColumns = sizeof(Span) / sizeof(int64_t);

// False if the file ends first, or on an error, which it leaves in `error`.
bool read_all(int descriptor, iovec* parts, int count, int64_t offset, int& error) {
  while (count) {
    ssize_t got = preadv(descriptor, parts, count, offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) error = errno;
    if (got <= 0) return false;
    offset += got;
    for (; count && size_t(got) >= parts->iov_len; --count) got -= parts++->iov_len;
    if (count) *parts = {static_cast<uint8_t*>(parts->iov_base) + got, parts->iov_len - got};
  }
  return true;
}

// Pages that lie wholly within the span go straight to the buffer. The first and the last, which
// may not, go to `edges`.
bool read_checked(const Span& span, const uint32_t* checksums, uint8_t* buffer, int& error) {
  const int64_t end = span.offset + span.size;
  const int64_t first = span.offset / kPage, last = (end - 1) / kPage;
  const int64_t skipped = span.offset - first * kPage,
                inner = std::max<int64_t>(last - first - 1, 0);
  const int64_t in_first = std::min(kPage - skipped, span.size);
  const int64_t last_size = std::min(kPage, span.file_size - last * kPage);
  uint8_t edges[2][kPage];
  uint8_t *to = buffer + span.place, *middle = to + in_first;
  iovec parts[] = {
      {edges[0], kPage}, {middle, size_t(inner * kPage)}, {edges[1], size_t(last_size)}};
  const int count = first == last ? 1 : 3;
  if (!read_all(span.descriptor, parts + 3 - count, count, first * kPage, error)) return false;
  std::memset(edges[1] + last_size, 0, kPage - last_size);

  checksums += span.first_page;
  for (int64_t page = first; page <= last; ++page) {
    const uint8_t* bytes = page == last    ? edges[1]
                           : page == first ? edges[0]
                                           : middle + (page - first - 1) * kPage;
    if (page_checksum(bytes) != checksums[page]) return false;
  }
  std::memcpy(to, edges[first == last] + skipped, in_first);
  if (first != last) std::memcpy(middle + inner * kPage, edges[1], end - last * kPage);
  return true;
}

// Returns the first span that is damaged or cut short, or -1.
py::ssize_t read_many(const Span* spans, py::ssize_t count, const Array<uint32_t>& checksums,
                      py::array& out) {
  if (!(out.flags() & py::array::c_style)) throw std::invalid_argument("out is not contiguous");
  auto* buffer = static_cast<uint8_t*>(out.mutable_data());
  const int64_t room = out.nbytes(), pages = checksums.size();
  for (const Span* span = spans; span < spans + count; ++span) {
    if (span->size < 0 || span->place < 0 || span->size > room - span->place) {
      throw std::invalid_argument("a span lies outside the buffer");
    }
    if (span->first_page < 0 || span->first_page > pages || span->file_size < 0 ||
        span->file_size > (pages - span->first_page) * kPage) {
      throw std::invalid_argument("a file lies outside the checksums");
    }
    if (span->offset < 0 || span->offset > span->file_size - span->size) return span - spans;
  }

  int error = 0;
  py::ssize_t failed = -1;
  const uint32_t* expected = checksums.data();
  {
    py::gil_scoped_release release;
    for (py::ssize_t i = 0, next; i < count && failed < 0; i = next) {
      Span joined = spans[i];  // with the spans that continue it, as a member's rows often do
      for (next = i + 1; next < count; joined.size += spans[next++].size) {
        const Span& span = spans[next];
        if (span.descriptor != joined.descriptor || span.offset != joined.offset + joined.size ||
            span.place != joined.place + joined.size || span.file_size != joined.file_size) {
          break;
        }
      }
      if (joined.size && !read_checked(joined, expected, buffer, error)) failed = i;
    }
  }
  if (!error) return failed;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

py::ssize_t read_spans(const Array<int64_t>& spans, const Array<uint32_t>& checksums,
                       py::array out) {
  if (spans.ndim() != 2 || spans.shape(1) != kColumns) {
    throw std::invalid_argument("spans is not [n, 6]");
  }
  return read_many(reinterpret_cast<const Span*>(spans.data()), spans.shape(0), checksums, out);
}

// Fills `out`, and returns whether it is intact.
bool read_span(int64_t descriptor, int64_t file_size, int64_t first_page, int64_t offset,
               const Array<uint32_t>& checksums, py::array out) {
  const Span span{descriptor, file_size, first_page, offset, out.nbytes(), 0};
  return read_many(&span, 1, checksums, out) < 0;
}

// Of the whole pages of `content`.
Array<uint32_t> page_checksums(const Array<uint8_t>& content) {
  const py::ssize_t pages = content.size() / kPage;
  Array<uint32_t> checksums(pages);
  const uint8_t* from = content.data();
  uint32_t* to = checksums.mutable_data();
  {
    py::gil_scoped_release release;
    for (py::ssize_t page = 0; page < pages; ++page) to[page] = page_checksum(from + page * kPage);
  }
  return checksums;
}

const Binding binding([](py::module_& module) {
  module.attr("page_bytes") = kPage;
  module.def("read_spans", read_spans);
  module.def("read_span", read_span);
  module.def("page_checksums", page_checksums);
});

}  // namespace
}  // namespace vlfast::spans
