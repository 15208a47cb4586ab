"""Control of a HIFU transducer's focus and power."""
