// An Arduino Uno on simavr, as a shared library for simulated_uno.py. Times are counts of CPU cycles.

#include <avr_extint.h>
#include <avr_ioport.h>
#include <avr_uart.h>
#include <sim_avr.h>
#include <sim_elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  CPU_HZ = 16000000,
  UART_CYCLES_PER_BYTE = 1360,  // ten bits at 117647 baud, the chip's nearest rate to 115200
  HOST_CYCLES_PER_BYTE = 1389,  // ten bits at 115200 baud
  UART_RX_CAPACITY = 3,         // the chip's two-byte buffer and its shift register
  PIN_COUNT = 20,
  UART_SOURCE = PIN_COUNT,
  MAX_EVENT_COUNT = 4096,
  INPUT_CAPACITY = 65536,
};

typedef struct {
  uint64_t cycle;
  uint8_t source;  // an Arduino pin number, or UART_SOURCE
  uint8_t value;   // the pin's new level, or the transmitted byte
} Event;

typedef struct {
  struct Uno *uno;
  uint8_t source;
  uint8_t level;  // the last one recorded
} Probe;

typedef struct Uno {
  avr_t *avr;
  avr_uart_t *uart;
  Probe probes[PIN_COUNT];
  Event *events;
  int event_count;
  uint8_t input[INPUT_CAPACITY];  // a ring buffer whose indices wrap at its size
  uint16_t input_head, input_tail;
} Uno;

DEFINE_FIFO(uint16_t, uart_fifo);

static char get_port_name(int pin) { return pin < 8 ? 'D' : pin < 14 ? 'B' : 'C'; }

static int get_port_bit(int pin) { return pin < 8 ? pin : pin < 14 ? pin - 8 : pin - 14; }

static avr_irq_t *get_pin_irq(Uno *uno, int pin) {
  return avr_io_getirq(uno->avr, AVR_IOCTL_IOPORT_GETIRQ(get_port_name(pin)), get_port_bit(pin));
}

static void record_byte(avr_irq_t *irq, uint32_t value, void *parameter) {
  Uno *uno = parameter;
  uint64_t stop_bit_end = uno->avr->cycle + UART_CYCLES_PER_BYTE;
  uno->events[uno->event_count++] = (Event){stop_bit_end, UART_SOURCE, value};
}

static void record_level(avr_irq_t *irq, uint32_t value, void *parameter) {
  Probe *probe = parameter;
  Uno *uno = probe->uno;
  if (!uno->events || !!value == probe->level) return;
  probe->level = !!value;
  uno->events[uno->event_count++] = (Event){uno->avr->cycle, probe->source, probe->level};
}

// Start the next byte from the host. It is lost if the firmware has not read the earlier ones.
static avr_cycle_count_t feed_uart(avr_t *avr, avr_cycle_count_t cycle, void *parameter) {
  Uno *uno = parameter;
  if (uno->input_tail == uno->input_head) return 0;
  uint8_t value = uno->input[uno->input_tail++];
  if (uart_fifo_get_read_size(&uno->uart->input) < UART_RX_CAPACITY) {
    avr_raise_irq(uno->uart->io.irq + UART_IRQ_INPUT, value);
  }
  return cycle + HOST_CYCLES_PER_BYTE;
}

// A timer that repeats every cycle, so that a sleeping CPU does not skip past the end of a run.
static avr_cycle_count_t limit_sleep(avr_t *avr, avr_cycle_count_t cycle, void *parameter) {
  return avr->cycle + 1;
}

static void skip_sleep(avr_t *avr, avr_cycle_count_t cycle_count) {}

static void log_error(avr_t *avr, const int level, const char *format, va_list arguments) {
  if (level == LOG_ERROR) vfprintf(stderr, format, arguments);
}

// Restore the settings that simavr loses at a reset, and pull every pin low.
static void finish_reset(Uno *uno) {
  uno->uart->flags = 0;  // no echo to the console, and no usleep
  // Otherwise simavr polls pins 2 and 3 every cycle while they are low.
  for (int index = 0; index < 2; index++) avr_extint_set_strict_lvl_trig(uno->avr, index, 0);
  for (int pin = 0; pin < PIN_COUNT; pin++) avr_raise_irq(get_pin_irq(uno, pin), 0);
}

// Reset the chip, as its reset pin does.
void reset_uno(Uno *uno) { avr_reset(uno->avr); }

// Return a board that has the ELF file `path` in its flash, or NULL if that cannot be read.
Uno *create_uno(const char *path) {
  elf_firmware_t firmware = {0};
  avr_global_logger_set(log_error);
  if (elf_read_firmware(path, &firmware) || !firmware.flashsize) return NULL;
  Uno *uno = calloc(1, sizeof *uno);
  avr_t *avr = uno->avr = avr_make_mcu_by_name("atmega328p");
  avr_init(avr);
  firmware.frequency = CPU_HZ;
  avr_load_firmware(avr, &firmware);
  free(firmware.flash);
  avr->sleep = skip_sleep;
  for (avr_io_t *io = avr->io_port; io; io = io->next) {
    if (!strcmp(io->kind, "uart")) uno->uart = (avr_uart_t *)io;
  }
  avr_irq_register_notify(uno->uart->io.irq + UART_IRQ_OUTPUT, record_byte, uno);
  for (int pin = 0; pin < PIN_COUNT; pin++) {
    uno->probes[pin] = (Probe){uno, pin};
    avr_irq_register_notify(get_pin_irq(uno, pin), record_level, &uno->probes[pin]);
  }
  return uno;
}

void destroy_uno(Uno *uno) {
  avr_terminate(uno->avr);
  free(uno);
}

// Queue the `size` bytes at `data` for the UART. Bytes that do not fit are dropped.
void write_uart(Uno *uno, const uint8_t *data, int size) {
  for (int index = 0; index < size && (uint16_t)(uno->input_head + 1) != uno->input_tail; index++) {
    uno->input[uno->input_head++] = data[index];
  }
  if (!avr_cycle_timer_status(uno->avr, feed_uart, uno)) {
    avr_cycle_timer_register(uno->avr, 1, feed_uart, uno);
  }
}

// Close or open a switch from `pin` to ground. Only one pin of each port can be grounded at a time.
void set_switch(Uno *uno, int pin, int is_closed) {
  avr_ioport_external_t pull = {get_port_name(pin), is_closed << get_port_bit(pin), 0};
  avr_ioctl(uno->avr, AVR_IOCTL_IOPORT_SET_EXTERNAL(pull.name), &pull);
  avr_raise_irq(get_pin_irq(uno, pin), !is_closed);
}

uint64_t get_cycle(Uno *uno) { return uno->avr->cycle; }

// Run until `end_cycle`, or until `events`, of MAX_EVENT_COUNT elements, is nearly full.
// Return the number of events, or -1 if the firmware has crashed.
int run_uno(Uno *uno, uint64_t end_cycle, Event *events) {
  avr_t *avr = uno->avr;
  int state = cpu_Running;
  uno->events = events;
  uno->event_count = 0;
  avr_cycle_timer_register(avr, end_cycle - avr->cycle, limit_sleep, NULL);
  while (avr->cycle < end_cycle && uno->event_count < MAX_EVENT_COUNT - 2 * PIN_COUNT &&
         (state == cpu_Running || state == cpu_Sleeping)) {
    if (avr->pc == avr->reset_pc) finish_reset(uno);
    uno->uart->cycles_per_byte = UART_CYCLES_PER_BYTE;  // simavr counts eleven bits to a byte
    state = avr_run(avr);
  }
  avr_cycle_timer_cancel(avr, limit_sleep, NULL);
  uno->events = NULL;
  return state == cpu_Running || state == cpu_Sleeping ? uno->event_count : -1;
}
