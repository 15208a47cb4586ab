// The message layouts of docs/protocol.md. An AVR is little-endian and does not pad structs.
#pragma once

constexpr uint8_t PROTOCOL_VERSION = 1;

enum DeviceKind : uint8_t { KIND_HIFU = 1, KIND_STAGE = 3 };

enum MessageType : uint8_t {
  HELLO = 0x01,
  HALT = 0x02,
  COMMAND = 0x03,
  BOOTED = 0x80,
  WELCOME = 0x81,
  STATE = 0x82,
};

constexpr uint8_t FLAG_ACTIVE = 1;          // the beam is on, or the stage moves
constexpr uint8_t FLAG_SEQUENCE_VALID = 2;  // a command has taken effect since HELLO
constexpr uint8_t FLAG_DEADLINE = 4;        // deadlines are supported, or the command has one

struct HostHeader {
  MessageType type;
  uint16_t number;
};

template <typename Fields>
struct CommandMessage {
  HostHeader header;
  uint16_t sequence;
  uint8_t flags;
  Fields fields;
  uint32_t deadline_us;  // sent only with FLAG_DEADLINE
};

struct DeviceHeader {
  MessageType type;
  uint8_t number;
  uint16_t heard;
  uint32_t heard_us;
  uint32_t time_us;
  uint8_t trips;
  uint8_t flags;
  uint16_t sequence;
};

template <typename Limits>
struct WelcomeBody {
  uint8_t version;
  DeviceKind kind;
  uint32_t watchdog_us;
  uint32_t report_us;
  uint32_t delay_us;
  uint32_t period_ns;
  uint32_t update_us;
  Limits limits;
};
