// The periods of the timer interrupt (a tick) and of the output (an update).
#pragma once

constexpr uint16_t TICKS_PER_S = 16000;
constexpr uint8_t TICKS_PER_UPDATE = 32;
constexpr uint32_t UPDATE_US = 1000000 * TICKS_PER_UPDATE / TICKS_PER_S;
constexpr float UPDATE_S = UPDATE_US / 1e6;

// Return `end_us` minus `start_us`, which is correct across a wraparound of micros().
inline int32_t subtractTimes(uint32_t end_us, uint32_t start_us) { return end_us - start_us; }
