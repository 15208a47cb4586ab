#include "serial_link.h"

#include <util/crc16.h>

namespace {

constexpr uint32_t BAUD = 115200;
constexpr uint16_t INITIAL_CRC = 0xFFFF;
constexpr uint8_t FRAME_OVERHEAD = 5;  // two zeros, the first COBS code and the CRC
constexpr uint8_t RX_FRAME_COUNT = 4;

// Two ring buffers. The indices of `tx_bytes` wrap at its size.
ReceivedFrame rx_frames[RX_FRAME_COUNT];
volatile uint8_t rx_head, rx_tail;
volatile uint8_t tx_bytes[256];
volatile uint8_t tx_head, tx_tail;

// Writes one frame into `tx_bytes`. Messages are under 254 bytes, so no run needs the code 0xFF.
class FrameEncoder {
 public:
  FrameEncoder() : code_index(tx_head + 1), end_index(tx_head + 2) { tx_bytes[tx_head] = 0; }

  void appendBytes(const void *data, uint8_t size) {
    for (const uint8_t *next = static_cast<const uint8_t *>(data); size; size--, next++) {
      crc = _crc_xmodem_update(crc, *next);
      encodeByte(*next);
    }
  }

  // Append the CRC and the closing zero, and return the index after them.
  uint8_t finishFrame() {
    encodeByte(highByte(crc));
    encodeByte(lowByte(crc));
    encodeByte(0);
    tx_bytes[code_index] = 0;
    return end_index;
  }

 private:
  void encodeByte(uint8_t value) {
    if (value) {
      tx_bytes[end_index] = value;
    } else {
      tx_bytes[code_index] = end_index - code_index;
      code_index = end_index;
    }
    end_index++;
  }

  uint8_t code_index, end_index;
  uint16_t crc = INITIAL_CRC;
};

}  // namespace

ISR(USART_RX_vect) {
  static uint8_t size;  // MAX_FRAME_SIZE + 1 marks a frame that is too long
  const uint8_t value = UDR0;
  ReceivedFrame &frame = rx_frames[rx_head];
  if (value) {
    if (size < MAX_FRAME_SIZE) frame.bytes[size] = value;
    if (size <= MAX_FRAME_SIZE) size++;
    return;
  }
  const uint8_t next_head = (rx_head + 1) % RX_FRAME_COUNT;
  if (size && size <= MAX_FRAME_SIZE && next_head != rx_tail) {
    frame.arrival_us = micros();
    frame.size = size;
    rx_head = next_head;
  }
  size = 0;
}

ISR(USART_UDRE_vect) {
  if (tx_tail == tx_head) {
    UCSR0B &= ~_BV(UDRIE0);
  } else {
    UDR0 = tx_bytes[tx_tail++];
  }
}

void beginLink() {
  UCSR0A = _BV(U2X0);
  UCSR0C = _BV(UCSZ01) | _BV(UCSZ00);
  UBRR0 = (F_CPU / 4 / BAUD - 1) / 2;
  UCSR0B = _BV(RXEN0) | _BV(TXEN0) | _BV(RXCIE0);
}

ReceivedFrame *peekFrame() {
  if (rx_tail == rx_head) return nullptr;
  asm volatile("" ::: "memory");  // the frame must be read after `rx_head`
  return &rx_frames[rx_tail];
}

void releaseFrame() {
  asm volatile("" ::: "memory");  // the frame must be read before `rx_tail` is written
  rx_tail = (rx_tail + 1) % RX_FRAME_COUNT;
}

uint8_t decodeFrame(ReceivedFrame &frame) {
  uint16_t crc = INITIAL_CRC;
  uint16_t code_index = frame.bytes[0];
  for (uint8_t index = 1; index < frame.size; index++) {
    uint8_t value = frame.bytes[index];
    if (index == code_index) {
      code_index += value;
      value = 0;
    }
    frame.bytes[index - 1] = value;
    crc = _crc_xmodem_update(crc, value);
  }
  return code_index == frame.size && frame.size > 3 && crc == 0 ? frame.size - 3 : 0;
}

void sendFrame(const void *header, uint8_t header_size, const void *body, uint8_t body_size) {
  const uint8_t free_size = tx_tail - tx_head - 1;
  if (header_size + body_size + FRAME_OVERHEAD > free_size) return;
  FrameEncoder encoder;
  encoder.appendBytes(header, header_size);
  encoder.appendBytes(body, body_size);
  tx_head = encoder.finishFrame();
  UCSR0B |= _BV(UDRIE0);
}
