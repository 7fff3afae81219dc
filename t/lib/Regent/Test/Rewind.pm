package Regent::Test::Rewind;

use v5.26;
use warnings;
use experimental 'signatures';

# What the tests of the rewind share.

use Exporter 'import';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Workload;

our @EXPORT_OK = qw(depose_with kill_at_each_step random_rewinds rewind_of await_full_strength);

# The primary runs $writes while no replica listens, and is replaced without them. It is left running, read-only.
# No monitor is needed. Returns the new primary.
sub depose_with ($box, $primary, $writes) {
    my @replicas = $box->others($primary);
    $box->await_replicas($primary, @replicas);
    $_->sql('STOP SLAVE IO_THREAD') for @replicas;
    $writes->();
    lose_host($primary);
    my $failover = $box->regent('failover', '--yes', '--accept-loss', '--json');
    my $winner   = $box->database($failover->json->{winner} // die $failover->output);
    $primary->start->host->start_sshd;
    return $winner;
}

sub rewind_of ($box, $server, @flags) { return $box->regent('rejoin', "$server", '--rewind', @flags) }

# Until every server follows the primary, and none is under suspicion.
sub await_full_strength ($box) {
    my $is_whole = sub {
        my $status = status_of($box);
        my @odd    = grep { $_->{notes}->@* || $_->{state} !~ /\A(?:writable|replicating)\z/ } $status->{servers}->@*;
        return !@odd && $status->{ok} && $box->database($status->{primary});
    };
    return eval { wait_until 'the cluster is at full strength', $is_whole } // die $@, $box->regent('status')->output;
}

# Random transactions are rewound, and the tables compared with how they were before.
sub random_rewinds ($seeds, %options) {
    my $box = cluster(%options, size => 2);
    my ($primary) = $box->databases;
    $box->write_config(repl_password => $box->repl_password);
    Regent::Test::Workload->new(database => $primary)->create_tables;
    for my $seed (@$seeds) {
        srand $seed;
        my $workload = Regent::Test::Workload->new(database => $primary)->run(40);
        my $before   = $workload->contents;
        my $winner   = depose_with($box, $primary, sub { $workload->run(60) });
        ok !eq_hash($workload->contents, $before), "seed $seed: the tail has changed the tables";

        my $rewind = rewind_of($box, $primary, '--yes');
        is $rewind->exit_code, 0, 'it is rewound, and its rows are checked' or return diag $rewind->output;
        is_deeply $workload->contents, $before, 'every table is as it was before';

        Regent::Test::Workload->new(database => $winner)->run(10);
        $box->await_replicas($winner, $primary);
        is_deeply $workload->contents, $workload->contents($winner), 'and it replicates';
        $primary = $winner;
    }
    srand;
    return;
}

# An update that would show if it were taken back twice.
sub _change_rows ($database) {
    return insert_rows($database, 2)
        ->sql(q{UPDATE app.writes SET body = CONCAT(body, '+')}, 'DELETE FROM app.writes ORDER BY id DESC LIMIT 1');
}

sub kill_at_each_step (%options) {
    my $box = cluster(%options, size => 2);
    my ($primary) = $box->databases;
    $box->write_config(repl_password => $box->repl_password);
    my $resets = $options{gtid} || $primary->software->is_mariadb;
    my @steps  = (qw(lock demote compare take_back attach check_rows), $resets ? 'reset' : ());
    my @within = (
        qw(Operation::Part::Rewind::store Server::Rewinding::begin Server::Dangerous::commit_rewind),
        $resets ? 'Server::Dangerous::reset_binlog' : ()
    );
    for my $moment (@steps, map { "Regent::$_" } @within) {
        my $before = insert_rows($primary, 2)->checksums;
        my $winner = depose_with($box, $primary, sub { _change_rows($primary) });
        is rewind_of($box, $primary, '--yes', { fault => "KILL,$moment" })->exit_code, -1, "it is killed after $moment";
        my $again = rewind_of($box, $primary, '--yes');
        is $again->exit_code, 0, 'the same command finishes the work' or return diag $again->output;
        is_deeply $primary->checksums, $before, 'nothing was taken back twice, or left';
        is_intact($box, primaries => [_change_rows($winner)], replicas => [$primary]);
        $primary = $winner;
    }
    return;
}

1;
