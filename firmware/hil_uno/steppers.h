// Step pulses and limit switches, on the pins of Grbl's CNC shield.
#pragma once

#include <util/atomic.h>

#include "config.h"
#include "timing.h"

// The first of three consecutive bits, for X, Y and Z.
constexpr uint8_t STEP_BIT = PD2;       // pins 2, 3 and 4
constexpr uint8_t DIRECTION_BIT = PD5;  // pins 5, 6 and 7; high for the positive direction
constexpr uint8_t LIMIT_BIT = PB1;      // pins 9, 10 and 11; a closed switch pulls its pin low
constexpr uint8_t ENABLE_PIN = 8;       // low enables the motor drivers

constexpr uint8_t AXIS_MASK = (1 << AXIS_COUNT) - 1;
constexpr uint8_t REVERSED_MASK = IS_REVERSED[0] | IS_REVERSED[1] << 1 | IS_REVERSED[2] << 2;
constexpr float STEP_PULSE_US = 2.5;  // a DRV8825 needs 1.9

// Positions are fixed-point numbers of steps, with this many fractional bits.
constexpr uint8_t FRACTION_BITS = 8;

// A distance per update is then a rate per tick in these units, with no division or remainder.
constexpr uint16_t PHASE_PER_STEP = TICKS_PER_UPDATE << FRACTION_BITS;

// Moves each motor at a constant rate from one update to the next, by at most one step a tick.
class Steppers {
 public:
  void begin() {
    DDRD |= AXIS_MASK << STEP_BIT | AXIS_MASK << DIRECTION_BIT;
    PORTB |= AXIS_MASK << LIMIT_BIT;
    pinMode(ENABLE_PIN, OUTPUT);
  }

  // Send the pulses that the previous tick computed, and compute the next ones. It runs in the
  // timer interrupt, and `is_update` marks the first tick of an update.
  void runTick(bool is_update) {
    if (step_bits) {
      PORTD |= step_bits;
      _delay_us(STEP_PULSE_US);
      PORTD &= ~(AXIS_MASK << STEP_BIT);
      step_bits = 0;
    }
    if (is_update) startSegment();
    if (AXIS_COUNT > 0) advanceMotor<0>();
    if (AXIS_COUNT > 1) advanceMotor<1>();
    if (AXIS_COUNT > 2) advanceMotor<2>();
  }

  // Make `axis` move to `position_steps` between the next update and the one after it.
  void setTarget(uint8_t axis, float position_steps) {
    const int32_t target = lround(position_steps * (1 << FRACTION_BITS));
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) { motors[axis].target = target; }
  }

  // Return the signed number of pulses that `axis` had received at the last update.
  int32_t getStepCount(uint8_t axis) const {
    int32_t position;
    ATOMIC_BLOCK(ATOMIC_RESTORESTATE) { position = motors[axis].position; }
    return (position + (1 << FRACTION_BITS) / 2) >> FRACTION_BITS;
  }

  bool isLimitSwitchClosed(uint8_t axis) const { return !(PINB & _BV(LIMIT_BIT + axis)); }

 private:
  struct Motor {
    int32_t position = 0;  // at the last update
    int32_t target = 0;
    int16_t rate = 0;                     // the distance to the next update's position
    uint16_t phase = PHASE_PER_STEP / 2;  // a pulse is due when it passes a multiple of a step
  };

  void startSegment() {
    constexpr int16_t MAX_RATE = PHASE_PER_STEP;
    uint8_t direction_bits = REVERSED_MASK;
    for (uint8_t axis = 0; axis < AXIS_COUNT; axis++) {
      Motor &motor = motors[axis];
      motor.position += motor.rate;
      const int32_t rate = motor.target - motor.position;
      motor.rate = constrain(rate, -MAX_RATE, MAX_RATE);
      if (rate > 0) direction_bits ^= _BV(axis);
    }
    PORTD = (PORTD & ~(AXIS_MASK << DIRECTION_BIT)) | (direction_bits & AXIS_MASK) << DIRECTION_BIT;
  }

  template <uint8_t axis>
  void advanceMotor() {
    Motor &motor = motors[axis];
    const uint16_t phase = motor.phase + motor.rate;
    if ((phase ^ motor.phase) & PHASE_PER_STEP) step_bits |= _BV(STEP_BIT + axis);
    motor.phase = phase;
  }

  Motor motors[3];
  uint8_t step_bits = 0;
};
