package Regent::Node::Binlog::Literal;

use v5.26;
use warnings;
use experimental 'signatures';

# A value from a row image as SQL, to find its row by. Only for the types of which keys are made.

use Exporter 'import';
use Regent::Node::Binlog::Rows 'decimal_length';

our @EXPORT_OK = qw(literal_of);

my %LITERAL = (
    (map { $_ => \&_integer } 1, 2, 3, 8, 9),
    (map { $_ => \&_string } 15, 253, 254),
    (map { $_ => \&_date } 10,   14),
    13  => sub ($bytes, @) { $bytes eq "\0" ? 0 : 1900 + ord $bytes },
    17  => \&_timestamp,
    18  => \&_datetime,
    246 => \&_decimal,
);

# $column is from a Table_map. Gives nothing for any other type. A timestamp is in UTC, and a string is binary.
sub literal_of ($column, $bytes, $is_unsigned) {
    my ($type, @meta) = @$column;
    my $literal = $LITERAL{$type} // return;
    return _integer($bytes, 1) if $type == 254 && ($meta[0] == 247 || $meta[0] == 248);
    return $literal->($bytes, $is_unsigned, @meta);
}

sub _integer ($bytes, $is_unsigned, @) {
    my $is_negative = !$is_unsigned && ord(substr $bytes, -1) > 127;
    return unpack $is_negative ? 'q<' : 'Q<', $bytes . ($is_negative ? "\xff" : "\0") x 8;
}

sub _string ($bytes, @) { return q{x'} . unpack('H*', $bytes) . q{'} }

sub _date ($bytes, @) {
    my $bits = _integer($bytes, 1);
    return sprintf q{'%04d-%02d-%02d'}, $bits >> 9, $bits >> 5 & 15, $bits & 31;
}

sub _datetime ($bytes, @) {
    my $bits   = _big_endian(substr $bytes, 0, 5, '') - 2**39;
    my $months = $bits >> 22;
    my @day    = ($months / 13, $months % 13, $bits >> 17 & 31);
    return _moment(@day, $bits >> 12 & 31, $bits >> 6 & 63, $bits & 63, $bytes);
}

sub _timestamp ($bytes, @) {
    my $epoch = _big_endian(substr $bytes, 0, 4, '') or return _moment((0) x 6, $bytes);
    my ($year, $month, @rest) = reverse((gmtime $epoch)[0 .. 5]);
    return _moment($year + 1900, $month + 1, @rest, $bytes);
}

# The last part is the fraction, in which each byte stands for two digits.
sub _moment (@parts) {
    my $fraction = pop @parts;
    return sprintf q{'%04d-%02d-%02d %02d:%02d:%02d.%06d'}, @parts,
        _big_endian($fraction) * 100**(3 - length $fraction);
}

# Groups of nine digits, with the rest on the outside. The first bit is the sign, and a negative number is inverted.
sub _decimal ($bytes, $, $precision, $scale) {
    my $is_negative = ord($bytes) < 128;
    $bytes ^= "\x80";
    $bytes ^= "\xff" x length $bytes if $is_negative;
    my $digits = sub (@groups) {
        join '', map { sprintf '%0*d', $_, _big_endian(substr $bytes, 0, decimal_length($_), '') } grep { $_ } @groups;
    };
    my $whole    = $digits->(($precision - $scale) % 9, (9) x (($precision - $scale) / 9));
    my $fraction = $digits->((9) x ($scale / 9), $scale % 9);
    return ($is_negative ? '-' : '') . (($whole =~ s/\A0+//r) || 0) . (length $fraction ? ".$fraction" : '');
}

sub _big_endian ($bytes) { return unpack 'Q>', "\0" x (8 - length $bytes) . $bytes }

1;
