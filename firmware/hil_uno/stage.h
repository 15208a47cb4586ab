// A stage that follows a moving setpoint within its travel, speed and acceleration.
#pragma once

#include "protocol.h"
#include "steppers.h"

// Return whether `axis` and the axes after it have limits that the step generator can serve.
constexpr bool hasValidLimits(uint8_t axis = 0) {
  return axis == AXIS_COUNT ||
         (STEPS_PER_MM[axis] > 0 && TRAVEL_MM[axis] > 0 && SPEED_MM_PER_S[axis] > 0 &&
          ACCELERATION_MM_PER_S2[axis] > 0 &&
          STEPS_PER_MM[axis] * SPEED_MM_PER_S[axis] <= TICKS_PER_S &&
          STEPS_PER_MM[axis] * TRAVEL_MM[axis] <= 250000 && hasValidLimits(axis + 1));
}

static_assert(AXIS_COUNT >= 1 && AXIS_COUNT <= 3, "config.h: AXIS_COUNT must be 1, 2 or 3");
static_assert(hasValidLimits(),
              "config.h: each limit must be positive, STEPS_PER_MM * SPEED_MM_PER_S at most 16000, "
              "and STEPS_PER_MM * TRAVEL_MM at most 250000");

// The motion planner of one axis. Its units are steps and updates.
class AxisPlanner {
 public:
  void begin(uint8_t axis) {
    steps_per_mm = STEPS_PER_MM[axis];
    end_position = floor(TRAVEL_MM[axis] / 2 * steps_per_mm);
    max_speed = SPEED_MM_PER_S[axis] * steps_per_mm * UPDATE_S;
    acceleration = ACCELERATION_MM_PER_S2[axis] * steps_per_mm * UPDATE_S * UPDATE_S;
    acceleration = fmin(acceleration, max_speed);  // more than full speed in one update is unusable
    braking_distance = max_speed * (max_speed / acceleration + 1) / 2;
  }

  // Follow a setpoint that starts at `position_mm`, or brake if an argument is not finite.
  void trackSetpoint(float position_mm, float velocity_mm_per_s) {
    setpoint = position_mm * steps_per_mm;
    setpoint_velocity = velocity_mm_per_s * UPDATE_S * steps_per_mm;
    is_tracking = isfinite(setpoint) && isfinite(setpoint_velocity);
  }

  void startBraking() { is_tracking = false; }

  // Plan one update, and return the position at its end.
  float planUpdate(bool is_limit_switch_closed) {
    float desired_velocity = 0;
    if (is_tracking) {
      desired_velocity = setpoint_velocity + computeApproachVelocity(setpoint - position);
      setpoint += setpoint_velocity;
    }
    const float end = copysign(end_position, desired_velocity);
    const float allowed_velocity = computeApproachVelocity(end - position);
    if (fabs(desired_velocity) > fabs(allowed_velocity)) desired_velocity = allowed_velocity;
    const float change = desired_velocity - velocity;
    velocity = fabs(change) > acceleration ? velocity + copysign(acceleration, change)
                                           : desired_velocity;
    // The switches at both ends share a pin. The boot position lies between them, so the sign of
    // `position` tells which one is closed. One that is closed at boot blocks both directions.
    if (is_limit_switch_closed && velocity * position >= 0) velocity = 0;
    position += velocity;
    return position;
  }

  // Return whether the axis moves, or is over half a step from a setpoint that it is to reach.
  bool isMoving() const {
    const float target = constrain(setpoint, -end_position, end_position);
    const bool is_at_rest = position + velocity == position;  // zero, or lost to rounding
    return !is_at_rest || (is_tracking && fabs(target - position) > 0.5);
  }

 private:
  // Return the highest velocity from which the axis can stop at the signed `distance`.
  float computeApproachVelocity(float distance) const {
    const float magnitude = fabs(distance);
    if (magnitude >= braking_distance) return copysign(max_speed, distance);
    if (magnitude <= acceleration) return distance;
    const float speed = sqrt(acceleration * (acceleration / 4 + 2 * magnitude)) - acceleration / 2;
    return copysign(speed, distance);
  }

  float steps_per_mm, end_position, max_speed, acceleration, braking_distance;
  float position = 0, velocity = 0, setpoint = 0, setpoint_velocity = 0;
  bool is_tracking = false;
};

class Stage {
 public:
  static constexpr DeviceKind KIND = KIND_STAGE;
  static constexpr uint32_t REPORT_US = 10000;
  static constexpr uint32_t DELAY_US = UPDATE_US;  // each update plans the motion of the next one

  struct Limits {
    float step_mm;
    float travel_mm[AXIS_COUNT], speed_mm_per_s[AXIS_COUNT], acceleration_mm_per_s2[AXIS_COUNT];
  };
  struct Command {
    float position_mm[AXIS_COUNT], velocity_mm_per_s[AXIS_COUNT];
  };
  struct State {
    float position_mm[AXIS_COUNT];
  };

  void begin() {
    steppers.begin();
    for (uint8_t axis = 0; axis < AXIS_COUNT; axis++) planners[axis].begin(axis);
  }

  void runTick(bool is_update) { steppers.runTick(is_update); }

  void applyCommand(bool is_active, const Command &command) {
    if (!is_active) return haltOutput();
    for (uint8_t axis = 0; axis < AXIS_COUNT; axis++) {
      planners[axis].trackSetpoint(command.position_mm[axis], command.velocity_mm_per_s[axis]);
    }
  }

  void haltOutput() {
    for (AxisPlanner &planner : planners) planner.startBraking();
  }

  void startSession() {}

  void updateOutput() {
    for (uint8_t axis = 0; axis < AXIS_COUNT; axis++) {
      steppers.setTarget(axis, planners[axis].planUpdate(steppers.isLimitSwitchClosed(axis)));
    }
  }

  bool isActive() const {
    for (const AxisPlanner &planner : planners) {
      if (planner.isMoving()) return true;
    }
    return false;
  }

  Limits getLimits() const {
    Limits limits = {};
    for (uint8_t axis = 0; axis < AXIS_COUNT; axis++) {
      limits.step_mm = fmax(limits.step_mm, 1 / STEPS_PER_MM[axis]);
      limits.travel_mm[axis] = TRAVEL_MM[axis];
      limits.speed_mm_per_s[axis] = SPEED_MM_PER_S[axis];
      limits.acceleration_mm_per_s2[axis] = ACCELERATION_MM_PER_S2[axis];
    }
    return limits;
  }

  State getState() const {
    State state;
    for (uint8_t axis = 0; axis < AXIS_COUNT; axis++) {
      state.position_mm[axis] = steppers.getStepCount(axis) / STEPS_PER_MM[axis];
    }
    return state;
  }

 private:
  Steppers steppers;
  AxisPlanner planners[AXIS_COUNT];
};
