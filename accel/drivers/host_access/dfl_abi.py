"""The ioctl numbers for Intel FPGAs, from the kernel's `fpga-dfl.h`."""

PORT_RESET = 0xB640
PORT_PR = 0xB680
PORT_RELEASE = 0x4004B681

# argsz, flags, port_id, buffer_size, buffer_address
PORT_PR_ARGUMENT = "=IIIIQ"
