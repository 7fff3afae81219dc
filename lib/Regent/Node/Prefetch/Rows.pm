package Regent::Node::Prefetch::Rows;

use v5.26;
use warnings;
use experimental 'signatures';

# Finds, in row events, the keys of the rows that an UPDATE or DELETE will change, as SQL literals.

use List::Util 'sum0';

my %FIXED =
    (1 => 1, 2 => 2, 3 => 4, 4 => 4, 5 => 8, 7 => 4, 8 => 8, 9 => 3, 10 => 3, 11 => 3, 12 => 8, 13 => 1, 14 => 3);
my %IS_INT  = map { $_ => 1 } 1, 2, 3, 8, 9;
my %TIMED   = (17 => 4, 18 => 5, 19 => 3);
my %IS_BLOB = map { $_ => 1 } 141, 242, 245, 252, 255;
my %META = ((map { $_ => 1 } 4, 5, keys %TIMED, keys %IS_BLOB), map { $_ => 2 } 15, 16, 140, 246, 247, 248, 253, 254);

# type => [has the header of version 2, has an after image]
my %CHANGE = (24 => [0, 1], 25 => [0, 0], 31 => [1, 1], 32 => [1, 0]);

sub is_change ($type) { return $CHANGE{$type} }

# $body is a Table_map event without its header. Returns the table's id and description.
sub table_map ($body) {
    my ($id, $schema, $name, $rest) = unpack 'a6 x2 C/a x C/a x a*', $body;
    my @types = unpack 'C*', substr $rest, 0, _packed_number(\$rest), '';
    my $meta  = substr $rest, 0, _packed_number(\$rest);
    return (
        $id,
        {
            schema  => $schema,
            name    => $name,
            columns => [map { [$_, unpack 'C*', substr $meta, 0, $META{$_} // 0, ''] } @types]
        }
    );
}

# $is_unsigned says so for each column. Returns, for each row, { column number => literal }. It dies on a type that it does not know.
sub before_images ($type, $body, $table, $is_unsigned) {
    my ($has_extra, $has_after) = $CHANGE{$type}->@*;
    substr $body, 0, 8 + ($has_extra ? unpack 'x8 v', $body : 0), '';
    my $count  = _packed_number(\$body);
    my @images = map {
        my $bits = substr $body, 0, ($count + 7) >> 3, '';
        [grep { vec $bits, $_, 1 } 0 .. $count - 1]
    } 0 .. $has_after;
    my @rows;
    while (length $body) {
        my ($before) = map { _image(\$body, $_, $table->{columns}, $is_unsigned) } @images;
        push @rows, $before;
    }
    return @rows;
}

sub _image ($body, $present, $columns, $is_unsigned) {
    die "an empty row image\n" if !@$present;
    my ($nulls, %literal) = substr $$body, 0, (@$present + 7) >> 3, '';
    for my $number (map { $present->[$_] } grep { !vec $nulls, $_, 1 } 0 .. $#$present) {
        my ($type, @meta) = $columns->[$number]->@*;
        my $prefix = _prefix_length($type, @meta);
        my $length = $prefix ? unpack 'V', substr($$body, 0, $prefix, '') . "\0" x 3 : _length($type, @meta);
        my $bytes  = substr $$body, 0, $length, '';
        if    ($IS_INT{$type})              { $literal{$number} = _integer($bytes, $is_unsigned->[$number]) }
        elsif ($prefix && !$IS_BLOB{$type}) { $literal{$number} = q{x'} . unpack('H*', $bytes) . q{'} }
    }
    return \%literal;
}

# CHAR, ENUM and SET share a type; two bits of the first metadata byte extend the length.
sub _prefix_length ($type, @meta) {
    return $meta[0]         if $IS_BLOB{$type};
    return $meta[1] ? 2 : 1 if $type == 15  || $type == 253    || $type == 140;
    return 0                if $type != 254 || $meta[0] == 247 || $meta[0] == 248;
    return ($meta[0] & 0x30) == 0x30 ? 1 : 2;
}

sub _length ($type, @meta) {
    return $FIXED{$type} if $FIXED{$type};
    return $TIMED{$type} + (($meta[0] + 1) >> 1) if $TIMED{$type};
    return $meta[1] + ($meta[0] ? 1 : 0) if $type == 16;
    return $meta[1] if $type == 254;
    return sum0 map { 4 * int($_ / 9) + (0, 1, 1, 2, 2, 3, 3, 4, 4)[$_ % 9] } $meta[0] - $meta[1], $meta[1]
        if $type == 246;
    die "the unknown column type $type\n";
}

sub _integer ($bytes, $is_unsigned) {
    my $is_negative = !$is_unsigned && ord(substr $bytes, -1) > 127;
    return unpack $is_negative ? 'q<' : 'Q<', $bytes . ($is_negative ? "\xff" : "\0") x 8;
}

sub _packed_number ($text) {
    my $first = ord substr $$text, 0, 1, '';
    return $first < 251 ? $first : unpack 'V', substr($$text, 0, $first == 252 ? 2 : 3, '') . "\0\0";
}

1;
