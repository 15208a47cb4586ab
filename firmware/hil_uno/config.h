// The settings of the board. Edit them, and upload the sketch again.
#pragma once

// What the board is: Stage or BeamGate.
using Device = class Stage;

// The axes that have a motor: 1 for X, 2 for X and Y, or 3 for X, Y and Z.
constexpr uint8_t AXIS_COUNT = 3;

// Each list is for X, Y and Z. The travel is centred on the position at the last reset.
constexpr float STEPS_PER_MM[3] = {200, 200, 200};
constexpr float TRAVEL_MM[3] = {50, 50, 50};
constexpr float SPEED_MM_PER_S[3] = {50, 50, 50};
constexpr float ACCELERATION_MM_PER_S2[3] = {500, 500, 500};
constexpr bool IS_REVERSED[3] = {false, false, false};

// The board halts this long after the last command.
constexpr uint32_t WATCHDOG_US = 120000;

// The output of a BeamGate, high for beam on. It floats during a reset, so it needs a pull-down
// resistor. Pin 13 is unsuitable: the bootloader pulses it.
constexpr uint8_t GATE_PIN = 12;
