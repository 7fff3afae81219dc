package Regent::Decide::Lag;

use v5.26;
use warnings;
use experimental 'signatures';

# How far a replica is behind, in seconds, from the best source at hand.

use Exporter 'import';
use List::Util qw(first max);
use Regent::Position::File 'reaches';

our @EXPORT_OK = qw(lag_of);

sub lag_of ($snapshot, $row, $primary) {
    my ($source, $seconds) = $row->{channel} && $row != $primary ? _measure($snapshot, $row, $primary) : ();
    return (lag => defined $seconds ? 0 + sprintf('%.1f', max 0, $seconds) : undef, lag_source => $source);
}

sub _measure ($snapshot, $row, $primary) {
    my $channel = $row->{channel};
    return (heartbeat => $primary->{heartbeat} - $row->{heartbeat})
        if defined $row->{heartbeat} && defined $primary->{heartbeat};

    # The applier's own figures know nothing of what has not been received. The primary's earlier positions do.
    my $is_direct = $channel->{source} eq ($primary->{id} // '');
    my $passed    = $is_direct && first { !reaches($channel->{executed}, $_->[1]) } $snapshot->{memory}{samples}->@*;
    my $at_least  = $passed ? $snapshot->{time} - $passed->[0] : 0;
    return (commit_timestamps => max $at_least, $channel->{applying_for})
        if defined $channel->{applying_for} && defined $channel->{lag};
    return (positions => 0) if $is_direct && $primary->{binlog} && reaches($channel->{executed}, $primary->{binlog});
    return $passed || defined $channel->{lag} ? (positions => max $at_least, $channel->{lag} // 0) : ();
}

1;
