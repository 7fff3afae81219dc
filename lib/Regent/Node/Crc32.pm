package Regent::Node::Crc32;

use v5.26;
use warnings;
use experimental 'signatures';

# The checksum of binlog events: zlib's, or the same in Perl on a host that has only perl-base.

use Exporter 'import';

our @EXPORT_OK = 'crc32';

use constant { POLYNOMIAL => 0xedb8_8320, ALL_BITS => 0xffff_ffff };
use constant HAS_ZLIB => !!eval { require Compress::Raw::Zlib };

sub crc32 ($bytes, $so_far = 0) {
    return HAS_ZLIB ? Compress::Raw::Zlib::crc32($bytes, $so_far) : crc32_in_perl($bytes, $so_far);
}

# Four bytes at a time, as two halves that are looked up.
sub crc32_in_perl ($bytes, $so_far) {
    state $low  = _table(32);
    state $high = _table(16);
    my $crc = $so_far ^ ALL_BITS;
    for my $word (unpack 'V*', $bytes) {
        $crc ^= $word;
        $crc = $low->[$crc & 0xffff] ^ $high->[$crc >> 16];
    }

    # Eight shifts of a byte are sixteen of that byte moved up by eight.
    for my $byte (unpack 'C*', substr $bytes, length($bytes) & ~3) {
        $crc = $crc >> 8 ^ $high->[(($crc ^ $byte) & 0xff) << 8];
    }
    return $crc ^ ALL_BITS;
}

# What becomes of each 16-bit value after so many shifts. That is linear, so each bit doubles the table.
sub _table ($shifts) {
    my @table = 0;
    for my $bit (0 .. 15) {
        my $effect = 1 << $bit;
        $effect = $effect >> 1 ^ ($effect & 1 ? POLYNOMIAL : 0) for 1 .. $shifts;
        push @table, map { $_ ^ $effect } @table;
    }
    return \@table;
}

1;
