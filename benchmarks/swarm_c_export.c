/* Runs an exported team on recorded readings, and prints a hash of its outputs and memories after each step.
 * swarm_c_export.py builds it for this machine, and for a bare Cortex-M4 that prints through semihosting. */
#include <stddef.h>

#include "policy.h"

static const float readings[] = {
#include "readings.inc"
};

static void print(const char *text);

/* FNV-1a. */
static uint32_t hashed(uint32_t hash, const void *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) hash = (hash ^ ((const uint8_t *)bytes)[i]) * 16777619u;
    return hash;
}

int main(void) {
    static policy_state team[POLICY_ROBOTS];
    const size_t per_step = POLICY_ROBOTS * POLICY_OBSERVATION_SIZE;
    uint32_t hash = 2166136261u;
    for (int robot = 0; robot < POLICY_ROBOTS; robot++) policy_reset(&team[robot], robot, POLICY_ROBOTS);
    for (const float *seen = readings; seen < readings + sizeof readings / sizeof *readings; seen += per_step) {
#if POLICY_MESSAGE_SIZE
        for (int sender = 0; sender < POLICY_ROBOTS; sender++) {
            float message[POLICY_MESSAGE_SIZE];
            if (!policy_speak(&team[sender], seen + sender * POLICY_OBSERVATION_SIZE, message)) return 1;
            for (int robot = 0; robot < POLICY_ROBOTS; robot++) policy_hear(&team[robot], sender, message);
        }
#endif
        for (int robot = 0; robot < POLICY_ROBOTS; robot++) {
#if POLICY_ACTION_COUNT
            int32_t action[POLICY_ACTION_SIZE];
#else
            float action[POLICY_ACTION_SIZE];
#endif
            if (!policy_act(&team[robot], seen + robot * POLICY_OBSERVATION_SIZE, action)) return 1;
            hash = hashed(hashed(hash, action, sizeof action), &team[robot], offsetof(policy_state, scratch));
        }
        static char line[] = "00000000\n";
        for (int digit = 0; digit < 8; digit++) line[digit] = "0123456789abcdef"[hash >> 4 * digit & 15];
        print(line);
    }
    return 0;
}

#if __STDC_HOSTED__
#include <stdio.h>

static void print(const char *text) { fputs(text, stdout); }
#else
enum { WRITE_STRING = 0x04, EXIT = 0x18, FINISHED = 0x20026, FAILED = 0x20023 };

static void semihost(int operation, const void *argument) {
    __asm__ volatile("mov r0, %0\n mov r1, %1\n bkpt 0xab" : : "r"(operation), "r"(argument) : "r0", "r1", "memory");
}

static void print(const char *text) { semihost(WRITE_STRING, text); }

void start(void) {
    *(volatile uint32_t *)0xe000ed88 |= 0xfu << 20; /* Turns the floating-point unit on. */
    __asm__ volatile("dsb\n isb");
    semihost(EXIT, (const void *)(main() ? FAILED : FINISHED));
}

static const struct { uint32_t stack; void (*reset)(void); } vectors
    __attribute__((section(".vectors"), used)) = {0x20400000, start};
#endif
