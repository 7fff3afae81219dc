package Regent::Decide::Findings;

use v5.26;
use warnings;
use experimental 'signatures';

# What `regent check` finds in a survey. An error blocks or endangers a failover; a warning costs data or time
# in some failure; a note is worth knowing.

use Exporter 'import';
use List::Util 'pairvalues';
use List::UtilsBy 'uniq_by';
use Regent::Decide::Findings::Cluster qw(about_cluster about_other_candidates);
use Regent::Decide::Findings::Finding 'finding';
use Regent::Decide::Findings::Role   qw(about_primary about_replica);
use Regent::Decide::Findings::Server qw(about_server about_unreachable);
use Regent::Decide::Readiness 'hazards';
use Regent::Decide::Reseed 'rehearse_reseeds';
use Regent::Decide::Silences 'about_silences';
use Regent::Decide::Topology 'is_up';

our @EXPORT_OK = qw(findings);

my %RANK = (error => 0, warning => 1, note => 2);

# `status` is red for these too, but a failover would work.
my %IS_ONLY_WARNING =
    map { $_ => 1 } qw(replica_writable vip_absent cannot_apply semisync_lowered semisync_pending semisync_lost);

# These are found as `unreachable` and `replication_stopped`.
my %IS_TOLD_OTHERWISE = map { $_ => 1 } qw(unusable applier_failed);

# $plans comes from Regent::Decide::Status::rehearse.
sub findings ($survey, $primary, $plans) {
    my @rows     = grep { !$_->{drained} } $survey->{servers}->@*;
    my @findings = (
        about_silences($survey->@{qw(settings memory)}),
        _refusals($plans),
        _hazards($survey, $primary, $plans),
        about_other_candidates($survey, $primary, $plans->{crash}{winner} // ''),
        map({ +{ %$_, severity => 'warning' } } $plans->{crash}{warnings}->@*),
        map({ about_unreachable($survey, $_, $primary) } grep { !is_up($_) } @rows),
        map({ _reachable($survey, $_, $primary) } grep { is_up($_) } @rows),
        about_cluster($survey, $primary),
        map({ _drained($_) } grep { $_->{drained} } $survey->{servers}->@*),
        _reseeds($survey, $primary),
    );
    my @sorted = map { $findings[$_] }
        sort { $RANK{ $findings[$a]{severity} } <=> $RANK{ $findings[$b]{severity} } || $a <=> $b } 0 .. $#findings;
    return @sorted;
}

sub _refusals ($plans) {
    my @always            = $plans->{crash}{refusals}->@*;
    my %is_always_refused = map  { $_->{code} => 1 } @always;
    my @on_host_loss      = grep { !$is_always_refused{ $_->{code} } } $plans->{host_loss}{refusals}->@*;
    my $refused           = 'a failover would be refused';
    return (
        map({ finding(error   => $_->{code}, undef, "$refused: $_->{text}", '') } @always),
        map({ finding(warning => $_->{code}, undef, "if the primary's host is lost, $refused: $_->{text}", '') }
            @on_host_loss),
    );
}

sub _hazards ($survey, $primary, $plans) {
    return if !is_up($primary);
    my @hazards = grep { !$IS_TOLD_OTHERWISE{ $_->{code} } } hazards($survey, $primary, $plans);
    return map { +{ %$_, severity => $IS_ONLY_WARNING{ $_->{code} } ? 'warning' : 'error' } } @hazards;
}

sub _reachable ($survey, $row, $primary) {
    return (about_server($survey, $row),
        $row == $primary ? about_primary($survey, $row) : about_replica($survey, $row, $primary));
}

sub _drained ($row) {
    return finding(
        note => 'drained',
        $row, 'it is drained, and is not checked',
        "'regent undrain $row->{id}' ends that."
    );
}

sub _reseeds ($survey, $primary) {
    my @obstacles = uniq_by { $_->{text} } map { @$_ } pairvalues rehearse_reseeds($survey, $primary);
    return
        map { finding(note => 'no_reseed', undef, "a reseed could not run: $_->{text}", "$_->{remedy}.") } @obstacles;
}

1;
