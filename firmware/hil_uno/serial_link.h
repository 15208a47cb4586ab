// Messages over the UART, framed with a CRC-16 and COBS.
//
// It replaces Serial, which cannot tell when a byte arrived. The host synchronises its clock from
// those times.
#pragma once

#include <Arduino.h>

constexpr uint8_t MAX_FRAME_SIZE = 40;  // a three-axis COMMAND with a deadline has 37 bytes

struct ReceivedFrame {
  uint32_t arrival_us;  // of the closing zero
  uint8_t size;
  uint8_t bytes[MAX_FRAME_SIZE];
};

// Start the UART at 115200 baud, 8N1.
void beginLink();

// Return the oldest frame that has not been released, or nullptr.
ReceivedFrame *peekFrame();

// Release the frame that peekFrame() returned.
void releaseFrame();

// Replace the bytes of `frame` with its message. Return the message's size, or 0 if it is corrupt.
uint8_t decodeFrame(ReceivedFrame &frame);

// Queue `header` and `body` as one frame. It is dropped if the transmit buffer lacks space.
void sendFrame(const void *header, uint8_t header_size, const void *body, uint8_t body_size);
