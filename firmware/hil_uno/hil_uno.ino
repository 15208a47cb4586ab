// Firmware for an Arduino Uno that speaks hil's serial protocol, as a stage or as a beam gate.
// The settings are in config.h, the wiring in docs/bench.md and the protocol in docs/protocol.md.
// It is for bench work, not for treating patients.

#include <avr/sleep.h>
#include <avr/wdt.h>
#include <util/atomic.h>

#include "beam_gate.h"
#include "config.h"
#include "protocol.h"
#include "serial_link.h"
#include "stage.h"
#include "timing.h"

#if !defined(__AVR_ATmega328P__) || F_CPU != 16000000
#error "This sketch needs an ATmega328P at 16 MHz, as on an Uno R3."
#endif

constexpr uint32_t BOOTED_PERIOD_US = 50000;

enum SessionPhase : uint8_t { AWAITING_HELLO, WELCOMED, REPORTING };

Device device;
SessionPhase session_phase = AWAITING_HELLO;
DeviceHeader header;  // the fields that persist from one message to the next

CommandMessage<Device::Command> pending_command;
bool has_pending_command = false;

bool is_watchdog_running = false;
uint32_t watchdog_due_us;
uint32_t last_report_us;

volatile uint32_t last_update_us;
volatile bool is_update_due = false;

ISR(TIMER1_COMPA_vect) {
  static uint8_t tick_count;
  const bool is_update = ++tick_count % TICKS_PER_UPDATE == 0;
  device.runTick(is_update);
  if (is_update) {
    last_update_us += UPDATE_US;
    is_update_due = true;
  }
}

void startTimer() {
  ATOMIC_BLOCK(ATOMIC_RESTORESTATE) {
    TCCR1B = 0;
    TCCR1A = 0;
    TCNT1 = 0;
    OCR1A = F_CPU / TICKS_PER_S - 1;
    TIFR1 = _BV(OCF1A);
    TIMSK1 = _BV(OCIE1A);
    TCCR1B = _BV(WGM12) | _BV(CS10);  // count CPU cycles, and restart at OCR1A
    last_update_us = micros();        // it counts the same cycles, so the two never drift apart
  }
}

uint32_t getLastUpdateUs() {
  uint32_t time_us;
  ATOMIC_BLOCK(ATOMIC_RESTORESTATE) { time_us = last_update_us; }
  return time_us;
}

void sendMessage(MessageType type, uint32_t time_us, const void *body, uint8_t body_size) {
  header.type = type;
  header.time_us = time_us;
  header.flags = (header.flags & FLAG_SEQUENCE_VALID) | FLAG_DEADLINE;
  if (device.isActive()) header.flags |= FLAG_ACTIVE;
  sendFrame(&header, sizeof header, body, body_size);
  header.number++;
}

void sendWelcome() {
  const WelcomeBody<Device::Limits> body = {
      PROTOCOL_VERSION, Device::KIND,     WATCHDOG_US,       Device::REPORT_US,
      Device::DELAY_US, UPDATE_US * 1000, getLastUpdateUs(), device.getLimits(),
  };
  sendMessage(WELCOME, micros(), &body, sizeof body);
}

// Send the state that the device had at `time_us`, if the host has asked for reports.
void sendState(uint32_t time_us) {
  if (session_phase != REPORTING) return;
  const Device::State state = device.getState();
  sendMessage(STATE, time_us, &state, sizeof state);
}

// Send BOOTED or STATE if its period has elapsed at `update_us`.
void sendPeriodicReport(uint32_t update_us) {
  const bool has_session = session_phase != AWAITING_HELLO;
  if (update_us - last_report_us < (has_session ? Device::REPORT_US : BOOTED_PERIOD_US)) return;
  last_report_us = update_us;
  if (has_session) {
    sendState(update_us);
  } else {
    sendMessage(BOOTED, update_us, nullptr, 0);
  }
}

void haltDevice() {
  const bool was_active = device.isActive();
  has_pending_command = is_watchdog_running = false;
  device.haltOutput();
  if (Device::KIND == KIND_HIFU && was_active) sendState(micros());
}

// Return whether the `size` bytes of `message` have the length that its type and flags require.
bool hasValidSize(const CommandMessage<Device::Command> &message, uint8_t size) {
  const MessageType type = message.header.type;
  if (type == HELLO || type == HALT) return size == sizeof(HostHeader);
  const uint8_t omitted_size = message.flags & FLAG_DEADLINE ? 0 : sizeof message.deadline_us;
  return type == COMMAND && size == sizeof message - omitted_size;
}

// Keep `command` for the next update, and restart or stop the watchdog from `arrival_us`.
void queueCommand(const CommandMessage<Device::Command> &command, uint32_t arrival_us) {
  int32_t timeout_us = WATCHDOG_US;
  if (command.flags & FLAG_DEADLINE) {
    timeout_us = min(timeout_us, subtractTimes(command.deadline_us, arrival_us));
  }
  pending_command = command;
  has_pending_command = true;
  if (timeout_us <= 0) pending_command.flags &= ~FLAG_ACTIVE;
  is_watchdog_running = pending_command.flags & FLAG_ACTIVE;
  watchdog_due_us = arrival_us + timeout_us;
}

void handleFrame(ReceivedFrame &frame) {
  const uint8_t size = decodeFrame(frame);
  CommandMessage<Device::Command> message;
  static_assert(sizeof message + 3 <= MAX_FRAME_SIZE, "MAX_FRAME_SIZE must hold a COMMAND");
  memcpy(&message, frame.bytes, sizeof message);
  const MessageType type = message.header.type;
  if (!hasValidSize(message, size) || (session_phase == AWAITING_HELLO && type != HELLO)) return;

  header.heard = message.header.number;
  header.heard_us = frame.arrival_us;
  session_phase = type == HELLO ? WELCOMED : REPORTING;
  if (type == COMMAND) return queueCommand(message, frame.arrival_us);
  haltDevice();
  if (type == HELLO) {
    header.flags = header.sequence = 0;
    device.startSession();
    sendWelcome();
  }
}

void runUpdate(uint32_t update_us) {
  // A stage reports first: the command that it applies now moves it from the next update.
  if (Device::KIND == KIND_STAGE) sendPeriodicReport(update_us);
  if (is_watchdog_running && subtractTimes(update_us, watchdog_due_us) >= 0) {
    header.trips++;
    haltDevice();
  }
  if (has_pending_command) {
    has_pending_command = false;
    device.applyCommand(pending_command.flags & FLAG_ACTIVE, pending_command.fields);
    header.sequence = pending_command.sequence;
    header.flags |= FLAG_SEQUENCE_VALID;
    if (Device::KIND == KIND_HIFU) {
      sendState(micros());
      last_report_us = update_us;
    }
  }
  device.updateOutput();
  if (Device::KIND == KIND_HIFU) sendPeriodicReport(update_us);
}

void setup() {
  wdt_enable(WDTO_60MS);  // if an update is that late, a reset releases every output
  device.begin();
  beginLink();
  set_sleep_mode(SLEEP_MODE_IDLE);
  startTimer();
}

// Handle frames and updates in the order of their times, so that a command takes effect at the
// update that the host predicts.
void loop() {
  while (!is_update_due && !peekFrame()) sleep_mode();
  const bool has_update = is_update_due;
  const uint32_t update_us = getLastUpdateUs();
  ReceivedFrame *frame = peekFrame();
  if (frame && (!has_update || subtractTimes(update_us, frame->arrival_us) >= 0)) {
    handleFrame(*frame);
    releaseFrame();
  } else {
    is_update_due = false;
    runUpdate(update_us);
    wdt_reset();
  }
}
