package Regent::Test::Outage;

use v5.26;
use warnings;
use experimental 'signatures';

# Real power cuts of a busy cluster under strict semi-sync, after which it must heal with no command.
# t/live/power.t plays a few, and xt/outages.t many.

use Exporter 'import';
use List::Util 'shuffle';
use Test::More;
use Time::HiRes qw(sleep time);
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Rewind 'await_full_strength';

our @EXPORT_OK = qw(powered_cluster cut_primary black_out);

use constant { WRITERS => 6, LONGEST_PAUSE => 4 };

sub powered_cluster (%options) {
    my $box = lab_cluster(
        disks    => 1,
        workers  => 4,
        gtid     => 1,
        semisync => 1,
        settings => { failover_cooldown => 0 },
        %options
    );

    # As in a server's defaults.
    for my $replica (($box->databases)[1 .. $box->size - 1]) {
        $replica->sql('STOP SLAVE', 'CHANGE MASTER TO MASTER_CONNECT_RETRY = 60', 'START SLAVE')->sync;
    }
    return ($box, $box->monitor);
}

sub _busy ($box) {
    my $primary = await_full_strength($box);
    await_uptime($_) for $box->databases;
    my $writer = $box->writer(WRITERS, pause => 0.01, retry => 0.05);
    $writer->await_acks(100, $primary);
    await_rounds($primary, 2);
    return ($primary, $writer);
}

# Returns the seconds from the old primary's boot to full strength, and whether it was rewound.
sub cut_primary ($box, %overrides) {
    my ($primary, $writer) = _busy($box);
    my $failovers = $box->history('failover');
    my $rewinds   = grep { $_->{rewound} } $box->history('rejoin');
    $box->lab->cut_power($primary);
    my $record = $box->await_operation('failover', $failovers + 1);
    is $record->{verdict}{name}, 'lossless', 'the failover is lossless';

    my $booted = time;
    $box->lab->restore_power($primary, %overrides);
    my $winner  = await_full_strength($box);
    my $seconds = time - $booted;
    is_intact($box, writer => $writer, primaries => [$primary, $winner], replicas => [$box->others($winner)]);
    return ($seconds, (grep { $_->{rewound} } $box->history('rejoin')) > $rewinds);
}

# All hosts lose power, and boot in random order with random pauses. So does the manager's, if $monitor is given.
# Returns the seconds from the last boot to full strength, and the monitor.
sub black_out ($box, $monitor = undef) {
    my ($primary, $writer) = _busy($box);
    $monitor->slay if $monitor;
    $box->lab->cut_power(shuffle $box->databases);

    my $booted;
    for my $host (shuffle $box->databases, $monitor ? 'manager' : ()) {
        sleep rand() < 0.5 ? 0 : rand LONGEST_PAUSE;
        note "$host boots", $host eq $primary ? ', the primary' : '';
        $booted = time;
        if   (ref $host) { $box->lab->restore_power($host) }
        else             { $monitor = $box->start_regent('monitor') }
    }
    my $survivor = await_full_strength($box);
    my $seconds  = time - $booted;
    my @writers  = ($primary, $survivor == $primary ? () : $survivor);
    is_intact($box, writer => $writer, primaries => \@writers, replicas => [$box->others($survivor)]);
    is scalar(grep { ($_->{verdict}{name} // '') eq 'lost' } $box->history('failover')), 0, 'no verdict is "lost"';
    return ($seconds, $monitor);
}

1;
