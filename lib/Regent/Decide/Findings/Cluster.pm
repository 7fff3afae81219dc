package Regent::Decide::Findings::Cluster;

use v5.26;
use warnings;
use experimental 'signatures';

# What `regent check` finds about how the servers fit together, and about what is around them.

use Exporter 'import';
use List::Util qw(any uniq);
use Regent::Decide::Findings::Finding 'finding';
use Regent::Decide::Fitness 'why_not_follow';
use Regent::Decide::Readiness;
use Regent::Decide::Topology qw(followers is_up);

our @EXPORT_OK = qw(about_cluster about_other_candidates);

# They are passed over while a better one is there, but a switch may ask for them.
sub about_other_candidates ($survey, $primary, $winner_id) {
    my @replicas = grep { !$_->{drained} } followers($survey, $primary->{id});
    my @findings;
    for my $row (grep { $_->{id} ne $winner_id && !$_->{no_master} && $_->{log_bin} } @replicas) {
        my $no_feed = ($row->{rehearsed} // {})->{feed};
        push @findings,
            finding(
            error => 'no_feed',
            $row, "it could not be given rescued transactions: $no_feed", Regent::Decide::Readiness::FEED_REMEDY
            ) if $no_feed;
        for my $other (grep { $_ != $row && $_->{flavor} eq $row->{flavor} } @replicas) {
            my $why = why_not_follow($other, $row) // next;
            push @findings,
                finding(
                error => 'cannot_follow',
                $other, "it could not follow $row->{id}: $why", 'Make the two agree, or set no_master=1 there.'
                );
        }
    }
    return @findings;
}

sub about_cluster ($survey, $primary) {
    my @up       = grep { is_up($_) } $survey->{servers}->@*;
    my @replicas = followers($survey, $primary->{id});
    my @filters  = uniq map { $_->{channel}{filters} } grep { !$_->{no_master} } @replicas;
    my @logged   = uniq map { $_->{binlog_filters} } grep   { $_->{log_bin} && !$_->{no_master} } @up;
    return (
          uniq(map { $_->{server_id} } @up) < @up
        ? finding(error => 'same_server_id', undef, 'two servers share a server_id', 'Give each its own.')
        : (),
        uniq(map { $_->{flavor} } @up) > 1 ? finding(
            error => 'mixed_families',
            undef, 'MariaDB and MySQL are mixed, and cannot stand in for each other',
            'Set no_master=1 on the odd ones, and move them by hand.'
        ) : (),
        $survey->{settings}{check_repl_filter} && (@filters > 1 || @logged > 1) ? finding(
            error => 'filters_differ',
            undef, 'the servers that may be promoted have different replication or binlog filters',
            'Make them equal, set no_master=1 on the filtered ones, or set check_repl_filter=0.'
        ) : (),
        @replicas && !$primary->{local} && !(any { !$_->{local} } @replicas) ? finding(
            warning => 'no_witness',
            undef, q{every replica shares the manager's host, so a silent primary is never failed over},
            'Run the manager on a host of its own.'
        ) : (),
        _surroundings($survey, $primary),
    );
}

sub _surroundings ($survey, $primary) {
    return (
        map({ finding(
                    warning => 'binlog_server',
                    undef, "[$_->{section}] does not have the primary's current binlog ($_->{problem})",
                    'Point it at the primary, and check its master_binlog_dir.'
        ) } grep { $_->{problem} } ($survey->{binlog_servers} // [])->@*),
        ($survey->{nontransactional} // [])->@* ? finding(
            warning => 'nontransactional',
            $primary, 'a half-received statement on a table such as '
                . $survey->{nontransactional}[0]
                . ' cannot be rolled back, and would be applied twice', 'Use InnoDB.'
        ) : (),
        ($primary->{other_channels} // [])->@* ? finding(
            warning => 'primary_has_source',
            $primary, 'it replicates from outside the cluster, and that channel does not move to a new primary',
            'Set it up again after a failover or switch.'
        ) : (),
        $survey->{lacks_password} ? finding(
            warning => 'no_repl_password',
            undef, 'the replication password cannot be read, so a switch or a rejoin would be refused',
            'Set repl_password.'
        ) : (),
        map {
            finding(
                error => 'hook_missing',
                undef, "$_->{name} names $_->{program}, which is not an executable file",
                'Correct the path, or make it executable.'
            )
        } ($survey->{missing_hooks} // [])->@*,
    );
}

1;
