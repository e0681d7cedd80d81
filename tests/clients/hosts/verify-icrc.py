"""Works out the ICRC of every packet in a pcap file, sharing no code with the device.

Prints the number of packets, or fails at the first that has another ICRC.
"""
import struct
import sys
import zlib


def icrc(packet):
    masked = bytearray(packet)
    if packet[0] >> 4 == 4:
        udp, variable = 20, [1, 8, 10, 11]  # TOS, TTL and the checksum
    else:
        udp, variable = 40, [1, 2, 3, 7]  # the traffic class, flow label and hop limit
        masked[0] |= 0x0f
    for offset in variable + [udp + 6, udp + 7, udp + 8 + 4]:  # UDP's checksum, BTH byte 4
        masked[offset] = 0xff
    return struct.pack('<I', zlib.crc32(b'\xff' * 8 + masked))


total = 0
with open(sys.argv[1], 'rb') as file:
    file.seek(24)
    while header := file.read(16):
        packet = file.read(struct.unpack('<IIII', header)[2])[14:]
        total += 1
        if icrc(packet[:-4]) != packet[-4:]:
            sys.exit(f'packet {total} has another ICRC')
print(total)
