package Regent::Test::Chaos::Tally;

use v5.26;
use warnings;
use experimental 'signatures';

# The sums of a chaos run, by fault.

use List::Util qw(max sum0);

use Class::Tiny { faults => sub { {} }, invariants => sub { {} } };

my @COLUMNS =
    ('rounds', 'broken', 'no primary', qw(refused rewound rebuilt lossless unknown lost writes), 'writes lost');

sub add ($self, $name, $round, $seconds) {
    my %counts = ($round->counts->%*, rounds => 1, seconds => $seconds, broken => $round->breaches->@* ? 1 : 0);
    $self->faults->{$name}{$_} += $counts{$_} for keys %counts;
    my %is_broken = map { $_->[0] => 1 } $round->breaches->@*;
    $self->invariants->{$_}++ for keys %is_broken;
    return;
}

sub lines ($self) {
    my ($faults, $invariants) = ($self->faults, $self->invariants);
    my %total;
    for my $column (@COLUMNS, 'seconds') {
        $total{$column} = sum0 map { $_->{$column} // 0 } values %$faults;
    }
    my $width  = max 5, map { length } keys %$faults;
    my $format = join('  ', "%-${width}s", map { '%' . length($_) . 's' } @COLUMNS, 's each') . "\n";
    my $line   = sub ($name, $sums) {
        my $each = sprintf '%.1f', $sums->{seconds} / ($sums->{rounds} || 1);
        return sprintf $format, $name, map({ $sums->{$_} // 0 } @COLUMNS), $each;
    };
    return (
        sprintf($format, 'Fault', @COLUMNS, 's each'),
        map({ $line->($_, $faults->{$_}) } sort keys %$faults),
        $line->('All', \%total),
        map { "'$_' was broken in $invariants->{$_} rounds\n" } sort keys %$invariants
    );
}

1;
