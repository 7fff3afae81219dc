package Regent::Position::File;

use v5.26;
use warnings;
use experimental 'signatures';

# A place in a server's binary log, as plain data: { file => 'bin.000007', pos => 1234 }.

use Exporter 'import';
use List::Util 'reduce';

our @EXPORT_OK = qw(position position_text compare_positions reaches furthest file_number next_file);

sub position ($file, $pos) { return length $file ? { file => $file, pos => 0 + $pos } : undef }

sub position_text ($position) { return $position ? "$position->{file}:$position->{pos}" : 'unknown' }

sub file_number ($file) { return $file =~ /\.(\d+)\z/a ? 0 + $1 : -1 }

sub next_file ($file) { return $file =~ s/(\d+)\z/sprintf '%0*d', length $1, $1 + 1/aer }

# Suffixes compare as numbers, since 1000000 follows 999999. An unknown position is before every known one.
sub compare_positions ($one, $other) {
    return !!$one      <=> !!$other      if !$one || !$other;
    return $one->{pos} <=> $other->{pos} if $one->{file} eq $other->{file};
    return file_number($one->{file}) <=> file_number($other->{file}) || $one->{pos} <=> $other->{pos};
}

sub reaches ($position, $goal) { return compare_positions($position, $goal) >= 0 }

sub furthest (@positions) {
    return reduce { reaches($a, $b) ? $a : $b } @positions;
}

1;
