package Regent::Decide::Switch;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a live primary may be switched, and what on it would hold a switch up.

use Exporter 'import';
use List::Util 'first';
use Regent::Decide::Election 'elect';
use Regent::Decide::Topology qw(errant_transactions followers is_receiving is_up is_writer usurpers row_of);
use Regent::Decide::Versions 'version_warnings';
use Regent::Util::Error 'without_passwords';

our @EXPORT_OK = qw(plan_switch not_replicating blockers blocker_text);

sub plan_switch ($snapshot, $primary, %request) {
    my $plan = {
        elect($snapshot, $primary, to => $request{to}, live => 1, excluded => not_replicating($snapshot, $primary))->%*,
        primary  => $primary->{id},
        replicas => [map { $_->{id} } grep { $_->{locked} } followers($snapshot, $primary->{id})],
    };
    $plan->{refusals} =
        [map { { code => $_->[0], text => $_->[1] } } _refusals($snapshot, $primary, $plan, \%request)];
    my @following = (($request{detach_old} ? () : $primary), followers($snapshot, $primary->{id}));
    $plan->{warnings} = [version_warnings($snapshot, $plan->{winner}, @following)];
    return $plan;
}

sub not_replicating ($snapshot, $primary) {
    my @stopped = grep { $_->{channel}{receiver} ne 'running' || $_->{channel}{applier} ne 'running' }
        followers($snapshot, $primary->{id});
    return { map { $_->{id} => 'its replication is not running' } @stopped };
}

sub _refusals ($snapshot, $primary, $plan, $request) {
    my $to = $request->{to};
    return [
        primary_down => "$primary->{id} cannot be reached: $primary->{error}. For a dead primary, use 'regent failover'"
        ]
        if !is_up($primary);
    return [primary_down => "$primary->{id} cannot commit, and does not show its binlog position. See 'regent status'"]
        if $primary->{is_blocked};
    return [no_candidate => "$to is the primary already"] if $to && $to eq $primary->{id};
    my $why = $plan->{passed_over};
    return [
        no_candidate => $to ? "$to cannot be promoted: $why->{$to}" : 'no replica can be promoted: ' . join '; ',
        map { "$_: $why->{$_}" } sort keys %$why
        ]
        if !$plan->{winner};

    my $winner = row_of($snapshot, $plan->{winner});
    my $errant = errant_transactions($snapshot, $winner, $primary);
    my $clash = !$primary->{channel} && first { $_->{name} eq $winner->{channel}{name} } $primary->{other_channels}->@*;
    return [channel_in_use =>
            "$primary->{id} already has a channel '$clash->{name}', from $clash->{host}, and needs that name to follow"
            . " $winner->{id}. Remove it, or give one of the two another name"
        ]
        if $clash;
    my $member = first { $_->{clustered} } $snapshot->{servers}->@*;
    my @alone  = grep { $_ != $primary && !$_->{channel} && is_writer($snapshot, $_) } $snapshot->{servers}->@*;
    my $writer = first { !is_receiving($_) } @alone, usurpers($snapshot, $primary->{id});
    return (
        $member ? [clustered => "$member->{id} belongs to $member->{clustered}. Regent manages plain replication only"]
        : (),
        $writer ? [other_writer => "$writer->{id} is writable and does not replicate. Make it read-only, or attach it"]
        : (),
        $errant->is_empty || !$request->{refuses_errant} ? ()
        : [errant => "$winner->{id} has errant transactions (${\ $errant->text}). See 'regent check'"],
        $primary->{semisync}{enabled} && !$winner->{semisync}{available}
        ? [no_semisync => "$winner->{id} lacks the semi-sync source plugin. Install it"]
        : (),
    );
}

# $activity comes from Regent::Server::activity. Work younger than $seconds is expected to finish by itself.
# With `readers_too`, a transaction counts even if it has written nothing.
sub blockers ($activity, $seconds, %options) {
    my @blockers;
    my $is_stuck =
        sub ($open) { $options{readers_too} ? $open->{age} >= $seconds : $open->{writes} && $open->{age} > $seconds };
    for my $session ($activity->{sessions}->@*) {
        my $transaction = $activity->{transactions}{ $session->{id} };
        my $statement   = $session->{command} eq 'Sleep' ? undef : $session->{info};
        my $is_waiting  = ($session->{state} // '') =~ /\AWaiting for .*lock/;
        my ($kind, $age) =
            $activity->{locks}{ $session->{id} }
            ? ("lock on $activity->{locks}{$session->{id}}", $session->{time})
            : $statement && $session->{time} >= $seconds && _writes($statement)
            ? ($is_waiting ? 'waiting write' : 'long write', $session->{time})
            : $transaction && $is_stuck->($transaction) ? ('open transaction', $transaction->{age})
            :                                             next;
        push @blockers,
            {
            id   => 0 + $session->{id},
            kind => $kind,
            age  => 0 + $age,
            $session->%{qw(user host)},
            statements =>
                [map { without_passwords($_) } ($activity->{statements}{ $session->{id} } // [])->@*, $statement // ()],
            };
    }
    return (@blockers, map { { kind => "lock on $_", statements => [] } } $activity->{locked_tables}->@*);
}

sub blocker_text ($blocker) {
    return "$blocker->{kind}, by a session that the server does not name" if !$blocker->{id};
    my $statements = join '; ', map { s/\s+/ /gr } $blocker->{statements}->@*;
    return "$blocker->{kind}: session $blocker->{id}, $blocker->{user} from $blocker->{host}, $blocker->{age} s"
        . ($statements && ": $statements");
}

sub _writes ($statement) {
    $statement =~ s{\A(?:\s+|\(|/\*.*?\*/|(?:--|#)[^\n]*\n)+}{}s;
    return $statement !~ /\A(?:SELECT|SHOW|DO|EXPLAIN|DESCRIBE|WITH|CHECKSUM)\b/i || $statement =~ /\bFOR UPDATE\b/i;
}

1;
