/*
 * A multiboot program for the inner machine, which uses QEMU's edu device with no OS.
 *
 * Its command line ends in the device's address, such as 0000:05:00.0. It answers each character
 * from the first serial port with a line:
 *
 *   ?      the ids of the device and of the two bridges above it
 *   m      turns MSI off and on, for which the host's VFIO requests a new IRQ
 *   0-9    has the device compute that factorial, and waits for its interrupt
 */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

enum { COM1 = 0x3f8, COM1_STATUS = COM1 + 5, RECEIVED = 0x01, SENT = 0x20 };
enum { PIC_COMMAND = 0x20, PIC_MASK = 0x21, PIC_EOI = 0x20, TIMER_VECTOR = 8, EDU_VECTOR = 0x40 };
enum { ID = 0, COMMAND = 4, HEADER = 0x0c, BAR0 = 0x10, BUSES = 0x18, CAPABILITIES = 0x34 };
enum { MEMORY = 2, BUS_MASTER = 4, MSI = 5, MSI_ENABLE = 1 << 16 };
enum { FACTORIAL = 0x08, STATUS = 0x20, IRQ_STATUS = 0x24, IRQ_ACK = 0x64, RAISE_IRQ = 0x80 };
enum { APIC_EOI = 0xb0, APIC_SPURIOUS = 0xf0, APIC_ENABLE = 0x1ff };
#define APIC 0xfee00000u
#define REGISTER(base, offset) (*(volatile u32 *)((base) + (offset)))

/* The loader's GDT may be gone, and an interrupt reloads the code segment. */
__asm__(".section .multiboot, \"a\"\n"
	".long 0x1badb002, 0, -0x1badb002\n"
	".data\n"
	"gdt: .quad 0, 0x00cf9a000000ffff\n"
	"gdt_pointer: .word 15; .long gdt\n"
	".lcomm stack, 4096\n"
	".text\n"
	".globl _start\n"
	"_start: lgdt gdt_pointer; ljmp $8, $1f\n"
	"1: mov $stack + 4096, %esp; push 16(%ebx); call run\n");

static u32 edu;
static volatile u32 interrupts;
static struct { u16 low, segment, flags, high; } idt[EDU_VECTOR + 1];

static void outb(u16 port, u8 value) { __asm__ volatile("outb %0, %1" : : "a"(value), "d"(port)); }
static void outl(u16 port, u32 value) { __asm__ volatile("outl %0, %1" : : "a"(value), "d"(port)); }

static u8 inb(u16 port)
{
	u8 value;
	__asm__ volatile("inb %1, %0" : "=a"(value) : "d"(port));
	return value;
}

/* A function is its bus, slot and function number in 16 bits. */
static u32 config_read(u32 function, u32 offset)
{
	u32 value;
	outl(0xcf8, 1u << 31 | function << 8 | offset);
	__asm__ volatile("inl %1, %0" : "=a"(value) : "d"((u16)0xcfc));
	return value;
}

static void config_write(u32 function, u32 offset, u32 value)
{
	outl(0xcf8, 1u << 31 | function << 8 | offset);
	outl(0xcfc, value);
}

static void put(char letter)
{
	while (!(inb(COM1_STATUS) & SENT))
		;
	outb(COM1, letter);
}

static void print(u32 number)
{
	for (int shift = 28; shift >= 0; shift -= 4)
		put("0123456789abcdef"[number >> shift & 15]);
	put(' ');
}

static u32 hex(char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; }

/* Return the bridge that leads to a function's bus, or the host bridge. */
static u32 bridge_above(u32 function)
{
	for (u32 other = function & 0xff00; other--;)
		if ((config_read(other, HEADER) >> 16 & 0x7f) == 1 &&
		    (config_read(other, BUSES) >> 8 & 0xff) == function >> 8)
			return other;
	return 0;
}

static void restart_msi(u32 function)
{
	u32 at = config_read(function, CAPABILITIES) & 0xfc;
	while (at && (config_read(function, at) & 0xff) != MSI)
		at = config_read(function, at) >> 8 & 0xfc;
	config_write(function, at, config_read(function, at) & ~MSI_ENABLE);
	config_write(function, at + 4, APIC);
	config_write(function, at + 8, 0);
	config_write(function, at + 12, EDU_VECTOR);
	config_write(function, at, config_read(function, at) | MSI_ENABLE);
}

__attribute__((interrupt)) static void on_timer(void *frame)
{
	__asm__ volatile("outb %0, %1" : : "a"((u8)PIC_EOI), "N"(PIC_COMMAND));
}

__attribute__((interrupt)) static void on_edu(void *frame)
{
	REGISTER(edu, IRQ_ACK) = REGISTER(edu, IRQ_STATUS);
	interrupts++;
	REGISTER(APIC, APIC_EOI) = 0;
}

static void handle(int vector, void *handler)
{
	idt[vector] = (typeof(idt[0])){(u32)handler, 8, 0x8e00, (u32)handler >> 16};
}

/* The firmware's timer keeps running, so that waiting can halt the CPU. */
static void enable_interrupts(void)
{
	struct __attribute__((packed)) { u16 limit; void *base; } table = {sizeof(idt) - 1, idt};
	handle(TIMER_VECTOR, on_timer);
	handle(EDU_VECTOR, on_edu);
	outb(PIC_MASK, 0xfe);
	REGISTER(APIC, APIC_SPURIOUS) = APIC_ENABLE;
	__asm__ volatile("lidt %0; sti" : : "m"(table) : "memory");
}

void run(const char *end)
{
	while (*end)
		end++;
	u32 function = hex(end[-7]) << 12 | hex(end[-6]) << 8 | hex(end[-4]) << 7 |
		       hex(end[-3]) << 3 | hex(end[-1]);
	edu = config_read(function, BAR0) & ~15u;
	config_write(function, COMMAND, MEMORY | BUS_MASTER);
	enable_interrupts();
	for (;;) {
		while (!(inb(COM1_STATUS) & RECEIVED))
			__asm__ volatile("hlt");
		char command = inb(COM1);
		if (command == '?') {
			u32 port = bridge_above(function);
			print(config_read(function, ID));
			print(config_read(port, ID));
			print(config_read(bridge_above(port), ID));
		} else if (command == 'm') {
			restart_msi(function);
		} else {
			u32 before = interrupts;
			REGISTER(edu, STATUS) = RAISE_IRQ;
			REGISTER(edu, FACTORIAL) = hex(command);
			while (interrupts == before)
				__asm__ volatile("hlt");
			print(REGISTER(edu, FACTORIAL));
			print(interrupts);
		}
		put('\n');
	}
}
