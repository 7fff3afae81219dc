package Regent::Compat::Rules;

use v5.26;
use warnings;
use experimental 'signatures';

# What MHA refuses, as pure functions of a survey. Each returns the reasons.

use Exporter 'import';
use List::Util 'uniq';
use Regent::Decide::Election 'elect';
use Regent::Decide::Topology qw(followers is_up is_writable_source source_of);

our @EXPORT_OK = qw(against_failover against_start against_health against_filters uses_gtids);

sub uses_gtids ($survey) {
    return !grep { is_up($_) && ($_->{gtid_mode} // '') ne 'ON' } $survey->{servers}->@*;
}

sub against_failover ($survey, $primary) {
    my @others = grep { $_ != $primary } $survey->{servers}->@*;
    return (
        map({ "$_->{id} is dead, and does not have ignore_fail=1" } grep { !is_up($_) && !$_->{ignore_fail} } @others),
        map({ _unfit($survey, $_, $primary) } grep { is_up($_) } @others),
        followers($survey, $primary->{id}) ? () : 'there is no live replica',
    );
}

sub _unfit ($survey, $row, $primary) {
    my $channel = $row->{channel} // return "$row->{id} is no replica of this cluster, so there are two primaries";
    return "$row->{id} is writable and has replicas, so there are two primaries. Set read_only=1 on one of them"
        if is_writable_source($survey, $row);
    return
        "$row->{id} replicates from ${\ source_of($row)}, which is not the primary. Set multi_tier_slave=1 if that is intended"
        if source_of($row) ne $primary->{id} && !$row->{multi_tier_slave};
    return "the applier of $row->{id} stopped with error $channel->{applier_error}{code}"
        if $channel->{applier} eq 'stopped' && $channel->{applier_error} && !$row->{ignore_fail};
    return;
}

# %flags: ignore_fail_on_start, skip_ssh_check.
sub against_start ($survey, $primary, %flags) {
    my @rows     = $survey->{servers}->@*;
    my @replicas = followers($survey, $primary->{id});
    return (
        against_failover($survey, $primary),
        against_filters($survey, $primary),
        map({ "$_->{id} cannot be used: $_->{error}" } grep { $_->{state} eq 'error' } @rows),
        map({ "$_->{id} is dead; --ignore_fail_on_start is needed to start without it" }
            grep { $_ != $primary && !is_up($_) && $_->{ignore_fail} && !$flags{ignore_fail_on_start} } @rows),
        map({ "$_->{id} has no position, as after RESET SLAVE. Attach it again" }
            grep { $_ != $primary && _was_reset($_) } @rows),
        map({ "the account $_->{lacks_account} lacks REPLICATION SLAVE on $_->{id}" }
            grep { $_->{lacks_account} } @replicas),
        elect($survey, $primary, live => 1)->{winner} ? () : 'no replica can become the primary',
        uses_gtids($survey)
        ? ()
        : (
            map({ "$_->{id}: $_->{abilities}{ssh}" } grep { $_->{abilities}{ssh} } @replicas,
                is_up($primary) && !$flags{skip_ssh_check} ? $primary : ()),
            is_up($primary) && $primary->{abilities}{binlog} ? "$primary->{id}: $primary->{abilities}{binlog}" : (),
        ),
    );
}

sub _was_reset ($row) {
    my $channel = $row->{channel} // return 0;
    return $channel->{receiver} eq 'stopped' && !$channel->{received};
}

sub against_filters ($survey, $primary) {
    return if !$survey->{settings}{check_repl_filter};
    my @applied = uniq map { $_->{channel}{filters} } followers($survey, $primary->{id});
    my @logged  = uniq map { $_->{binlog_filters} } grep { is_up($_) && $_->{log_bin} } $survey->{servers}->@*;
    return @applied > 1 || @logged > 1 ? 'the servers have different replication or binlog filters' : ();
}

sub against_health ($survey, $primary, $limit) {
    return map {
        my $channel = $_->{channel};
        $channel->{receiver} ne 'running' || $channel->{applier} ne 'running' ? "replication is not running on $_->{id}"
            : ($channel->{lag} // 0) > ($limit || 1)                          ? "$_->{id} is $channel->{lag} s behind"
            : ()
    } followers($survey, $primary->{id});
}

1;
