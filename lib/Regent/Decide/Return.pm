package Regent::Decide::Return;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a server that has come back may be attached as a replica, and where.

use Exporter 'import';
use Regent::Decide::Containment qw(containment has_gtids);
use Regent::Decide::Evidence 'may_differ_from_binlog';
use Regent::Decide::Topology qw(known source_of);
use Regent::Position 'gtids';
use Regent::Position::File qw(position_text reaches);

our @EXPORT_OK = qw(judge_rejoin why_not_adopt can_move_up has_recorded_place may_keep_channel is_stopped_by_seal);

use constant READ_ONLY_TRANSACTION => 1792;

# MariaDB's seal stops the applier too, and stays on a former primary that is attached other than by a rejoin.
sub is_stopped_by_seal ($row) {
    my $channel = $row->{channel} // return 0;
    return $channel->{applier} eq 'stopped'
        && ($channel->{applier_error} // { code => 0 })->{code} == READ_ONLY_TRANSACTION;
}

# For a replica without GTIDs that missed a switch, and has gone on reading the old primary's binlog past the place
# that the switch recorded. After a failover, what lies past that place may be a divergence.
sub can_move_up ($row, $source, $primary, $promotion) {
    my ($own, $upper) = ($row->{channel}, $source->{channel});
    return 0 if $own->{by_gtid} || $own->{on_feed} || $own->{delay} || $promotion && $promotion->{kind} ne 'switch';
    return 0 if $own->{receiver} eq 'stopped' && (!$promotion || reaches($promotion->{end}, $own->{received}));
    return
           $source->{locked}
        && source_of($source) eq $primary->{id}
        && "@$upper{qw(receiver applier)}" eq 'running running'
        && $source->{log_updates}
        && !$source->{binlog_filters}
        && !$source->{other_channels}->@*
        && !$upper->{by_gtid}
        && !$upper->{delay}
        && !$upper->{filters};
}

# Whether the place that $promotion recorded in its winner's binlog is where the server of a $rejoin has to begin.
sub has_recorded_place ($rejoin, $promotion) {
    return 0 if $rejoin->{role} ne 'former primary' || !$promotion;
    return $promotion->{winner} eq $rejoin->{primary} && !$promotion->{skips_writes};
}

# Whether the server's channel need only be started. One that was left on it while it was the primary may stand at
# GTIDs that its own writes have overtaken. %channel: by_gtid (as it is to run), resumes_rewind.
sub may_keep_channel ($rejoin, $row, %channel) {
    return 0 if source_of($row) ne $rejoin->{primary} || $rejoin->{rewound};
    return 1 if !$channel{by_gtid};
    return $row->{channel}{receiver} ne 'stopped' && !$channel{resumes_rewind};
}

# For a replica whose source, itself a replica, has died.
sub why_not_adopt ($orphan, $source, $primary) {
    my $channel = known($source)->{channel} // return "nothing is known of how $source->{id} replicated";
    return 'without GTIDs, its position means nothing on another server' if !$orphan->{channel}{by_gtid};
    return "$source->{id} filters or delays what it passes on"
        if $channel->{filters} || $channel->{delay} || known($source)->{binlog_filters};
    return;
}

# $returned and $primary are rows; $promotion is the record of the operation that deposed it, if that is known.
# %found: later (transactions in its binlog after the journalled end), cut_short (its binlog ends before that),
# before (its row when it was the primary), crashed, rebooted, replaced (its binlog is of another history).
# Gives { fetch_own }, or { refusal }. If the refusal is for `extra` transactions, `bar` is what would still stand
# against it without them, and extra_gtids, cluster_gtids and covers are what was compared.
sub judge_rejoin ($returned, $primary, $promotion, %found) {
    my $has_gtids = $returned->{flavor} eq $primary->{flavor} && has_gtids($returned);
    my %compared  = $has_gtids ? _compare_gtids($returned, $primary, $promotion) : ();
    my ($extra, $fewer) = @compared{qw(extra_gtids fewer)};
    my $is_end_final = !($has_gtids && $promotion && _has_gone_beyond_end($returned, $primary, $promotion));
    $extra ||= 'transactions from ' . $found{later}[0] . ' on' if $is_end_final && ($found{later} // [])->@*;

    my $bar = _doubt_about_data(%found) // ($has_gtids ? undef : _why_no_place($primary, $promotion, %found));
    if ($extra) {
        $bar //= 'its binlog lost its end, and it has written since' if $fewer || $found{cut_short};
        return { %compared, extra => $extra, refusal => "it has $extra, which the primary lacks", bar => $bar };
    }
    return { refusal => $bar } if $bar;
    return { refusal => "it lacks its own transactions $fewer, and the primary's binlog does not have them" }
        if $fewer && !$primary->{log_updates};
    return { fetch_own => $fewer };
}

# A winner that restarts with its old channel fetches the rest of the old primary's binlog.
sub _has_gone_beyond_end ($returned, $primary, $promotion) {
    return 1 if $promotion->{beyond_end};
    return 0 if !$promotion->{gtids};
    return !gtids($primary, $primary->{gtids})->written_by($returned)->minus(gtids($primary, $promotion->{gtids}))
        ->is_empty;
}

sub _doubt_about_data (%found) {
    return 'its binlog has been reset or restored since, so it cannot be told what it has' if $found{replaced};
    return scalar may_differ_from_binlog($found{before}, \%found);
}

sub _why_no_place ($primary, $promotion, %found) {
    return 'without GTIDs, it can only follow the primary that replaced it, at the position recorded then'
        if !$promotion || $promotion->{winner} ne $primary->{id} || !$found{later};
    return "$primary->{id} may have taken writes before its promotion, and without GTIDs it cannot fetch those"
        if $promotion->{skips_writes};
    return if !$found{cut_short};
    return
          'its binlog ends before '
        . position_text($promotion->{end})
        . ', and without GTIDs it cannot fetch the rest';
}

# Gives what only the returned server has, and what it lacks of its own transactions (`fewer`).
sub _compare_gtids ($returned, $primary, $promotion) {
    my %cluster = (
        flavor   => $primary->{flavor},
        complete => 1,
        gtids    => gtids($primary, $primary->{gtids}, $promotion && $promotion->{gtids})->text
    );
    my %own = ($returned->%{qw(flavor gtids)}, complete => 1);

    # A MariaDB primary may know only the last GTID that it took over in each domain.
    my $took_over = $promotion ? $promotion->{gtids} : !$primary->{log_updates} && $primary->{gtid_applied};
    my $covers    = $primary->{flavor} eq 'mariadb'                             && $took_over;
    return (
        cluster_gtids => $cluster{gtids},
        covers        => $covers,
        extra_gtids   => containment({ %cluster, covers => $covers }, \%own)->{missing} // '',
        fewer         => containment(\%own, \%cluster, $returned)->{missing} // '',
    );
}

1;
