package Regent::Decide::Trouble;

use v5.26;
use warnings;
use experimental 'signatures';

# What is wrong with one server, as `status`, the page and the alerts say it.

use Exporter 'import';
use Regent::Decide::Lag 'lag_of';
use Regent::Decide::SemiSync 'is_stalled';
use Regent::Decide::Topology qw(errant_transactions is_deposed is_up source_of);

our @EXPORT_OK = qw(outage_of trouble_with way_back way_to_start);

# Why it is out of service, if it is.
sub outage_of ($snapshot, $row, $primary) {
    return 'cannot be reached'                                         if !is_up($row);
    return $row->{read_only} ? 'is the primary, but read-only' : undef if $row == $primary;
    my $channel = $row->{channel};
    return 'does not replicate'              if !$channel || is_deposed($snapshot, $row->{id});
    return 'has stopped replicating'         if $channel->{applier} ne 'running' && $channel->{receiver} eq 'stopped';
    return 'does not apply what it receives' if $channel->{applier} ne 'running';
    return $channel->{receiver} ne 'running' ? 'does not receive from its source' : undef;
}

# The same, or anything else that a person should look at. Words that follow the server's name.
sub trouble_with ($snapshot, $row, $primary) {
    return if $row->{drained};
    my ($id, $memory, $outage) = ($row->{id}, $snapshot->{memory}, outage_of($snapshot, $row, $primary));
    my ($way_back) = is_up($row) && $row != $primary ? (way_back($snapshot, $row), way_to_start($row, $primary)) : ();
    return join '; ', grep { defined } $outage // 'is out of service', $way_back if $outage || $way_back;
    return is_stalled($row) ? 'waits for replicas to acknowledge its commits' : undef if $row == $primary;

    return 'is a writable replica' if !$row->{read_only} && !$row->{no_master};
    return q{has transactions that the primary lacks: 'regent repair --errant'}
        if $primary->{id} && !errant_transactions($snapshot, $row, $primary)->is_empty;
    return "may lack rows that it counts as applied: 'regent check'" if $memory->{doubted}{$id};
    my %measured = lag_of($snapshot, $row, $primary);
    my $lag      = ($measured{lag} // 0) - $row->{channel}{delay};
    return $lag && $lag > $snapshot->{settings}{max_lag} ? "is $measured{lag} s behind" : undef;
}

# For a replica with a stopped thread. A rejoin would move one of the second tier to the primary.
sub way_to_start ($row, $primary) {
    my $channel = $row->{channel} // return;
    return if !$primary->{id} || !is_up($primary);
    return if $channel->{receiver} ne 'stopped' && $channel->{applier} ne 'stopped';
    my $command = source_of($row) eq $primary->{id} ? "'regent rejoin $row->{id}'" : 'running START REPLICA there';
    return "$command starts it";
}

# For a server that is out of service: the command that brings it back, or says what would.
sub way_back ($snapshot, $row) {
    my ($id, $memory) = ($row->{id}, $snapshot->{memory});
    my ($rewind, $mark) = ($memory->{rewinds}{$id} // {}, $memory->{deposed}{$id} // $memory->{behind}{$id});
    return "$rewind->{flaw}: 'regent rejoin $id --reseed'"          if $rewind->{flaw};
    return "its reseed is unfinished: 'regent rejoin $id --reseed'" if $mark && $mark->{reseeding};
    return "not attached: '$mark->{next_command}'"                  if $mark && $mark->{next_command};
    return "not attached: 'regent rejoin $id'"                      if $mark || !$row->{channel} && $row->{read_only};
    return %$rewind ? "rewound; a monitor checks its rows, or 'regent rejoin $id'" : ();
}

1;
