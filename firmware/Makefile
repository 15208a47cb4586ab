# Builds the sketch and the simulated Uno from Debian's packages, which packages.txt lists.
SKETCH ?= hil_uno
BUILD ?= build

.PHONY: all sketch upload

all: sketch $(BUILD)/libuno.so

# Debian's Arduino core does not compile without DECIMAL_DIG.
sketch:
	mkdir -p "$(BUILD)/sketch"
	arduino-builder -compile -fqbn arduino:avr:uno -warnings more -tools /usr/bin \
		-hardware /usr/share/arduino/hardware -hardware /usr/share/arduino-builder \
		-prefs=compiler.cpp.extra_flags=-DDECIMAL_DIG=9 \
		-build-path "$$(realpath "$(BUILD)/sketch")" "$(SKETCH)/hil_uno.ino"

upload: sketch
	$(if $(PORT),,$(error Name the board's port, as in `make upload PORT=/dev/ttyACM0`))
	avrdude -p atmega328p -c arduino -b 115200 -P "$(PORT)" -D \
		-U "flash:w:$(BUILD)/sketch/hil_uno.ino.hex:i"

$(BUILD)/libuno.so: simulator/uno.c
	mkdir -p "$(BUILD)"
	$(CC) -O2 -Wall -shared -fPIC -isystem /usr/include/simavr -o "$@" $< -lsimavr
