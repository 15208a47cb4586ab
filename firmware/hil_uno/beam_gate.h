// One output pin that switches a beam. To the host it is a HIFU that is aimed once: the first
// beam-on command after HELLO fixes the focus. Echoing every commanded focus instead would score a
// beam that cannot be steered as if it tracked perfectly.
#pragma once

#include "config.h"
#include "protocol.h"

static_assert(GATE_PIN > 1 && GATE_PIN != LED_BUILTIN && GATE_PIN < NUM_DIGITAL_PINS,
              "config.h: GATE_PIN must be from 2 to 19, and not 13");

class BeamGate {
 public:
  static constexpr DeviceKind KIND = KIND_HIFU;
  static constexpr uint32_t REPORT_US = 20000;
  static constexpr uint32_t DELAY_US = 0;

  struct Limits {
    float reach_mm[3];
  };
  struct Command {
    float focus_mm[3], power_w;
  };
  using State = Command;

  void begin() { pinMode(GATE_PIN, OUTPUT); }

  void runTick(bool) {}

  // Switch the pin. A command with a value that is not finite turns the beam off.
  void applyCommand(bool is_active, const Command &command) {
    const float *focus_mm = command.focus_mm;
    if (!isfinite(focus_mm[0] + focus_mm[1] + focus_mm[2] + command.power_w)) return haltOutput();
    digitalWrite(GATE_PIN, is_active);
    if (!is_focus_fixed) state = command;
    state.power_w = command.power_w;
    is_focus_fixed |= is_active;
  }

  void haltOutput() { digitalWrite(GATE_PIN, LOW); }

  void startSession() { is_focus_fixed = false; }

  void updateOutput() {}

  bool isActive() const { return digitalRead(GATE_PIN); }

  Limits getLimits() const { return {{REACH_MM, REACH_MM, REACH_MM}}; }

  // The power is the commanded one: the board neither sets nor measures it.
  State getState() const { return state; }

 private:
  static constexpr float REACH_MM = 100;

  State state = {};
  bool is_focus_fixed = false;
};
