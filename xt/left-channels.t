#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The channels that a promotion does not move: those of rings, of replicas that fail, and of winners that keep theirs.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Layout qw(lay_out layout_of);

my @KINDS = ([software => 'mariadb', gtid => 0], [software => '8.4', gtid => 0, workers => 4]);

sub settings_of ($database) {
    my $status = $database->replication;
    my @names  = qw(Master_Host Master_Port Master_User Connect_Retry Master_SSL_Allowed Using_Gtid Auto_Position);
    return { $status->%{@names} };
}

# Its own row collides with the third that it is fed.
sub set_trap ($replica) {
    $replica->sql('STOP SLAVE', 'CHANGE MASTER TO MASTER_CONNECT_RETRY = 7', 'START SLAVE SQL_THREAD');
    return $replica->local_sql('INSERT INTO app.writes (id) VALUES (-3)');
}

sub write_rows ($primary, @ids) {
    return $primary->sql(map { "INSERT INTO app.writes (id) VALUES (-$_)" } @ids);
}

for my $kind (@KINDS) {
    scenario "a fed replica fails to apply (@$kind)" => sub {
        my $box = cluster(@$kind);
        my ($primary, $winner, $other) = $box->databases;
        my $monitor = $box->monitor;
        my $before  = settings_of(set_trap($other));
        $box->await_replicas(write_rows($primary, 1 .. 5), $winner);
        $primary->crash;
        like $box->await_operation('failover')->{left}{$other}, qr/error 1062/, 'it is left behind, with the cause';
        is_deeply settings_of($other), $before, 'its channel is as it was';
        await_rounds($other, 10);
        is scalar $box->history('rejoin'), 0, 'the monitor does not try the same transaction again';

        $other->local_sql('DELETE FROM app.writes WHERE id = -3')->sql('START SLAVE SQL_THREAD');
        is $box->await_operation('rejoin')->{outcome}, 'done', 'it is attached once its applier runs';
        is_intact($box, primaries => [$winner], replicas => [$other], rows => 5);
    };
}

scenario 'a fed replica fails in a rejoin' => sub {
    my $box = cluster();
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    my $before  = settings_of(set_trap($other));
    $box->await_replicas(write_rows($primary, 1 .. 5), $winner);
    $primary->crash;
    $box->await_operation('failover');
    like $box->regent('rejoin', "$other", '--yes')->output, qr/error 1062/, 'the rejoin names the cause';
    is_deeply settings_of($other), $before, 'and leaves the channel as it was';
};

scenario 'a fed acker fails, and only the lack of ackers fences the old primary' => sub {
    my $box = cluster(semisync => 1, size => 4, settings => { failure_timeout => 1 });
    my ($primary, $winner, $other, $fourth) = $box->databases;
    my $monitor = $box->monitor;
    set_trap($other);
    $box->await_replicas(write_rows($primary, 1 .. 5), $winner, $fourth);
    await_rounds($primary);
    lose_host($primary);
    my $record = $box->await_operation('failover');
    is_deeply [map { $_->{name} } $record->{fences}->@*], ['ackers_frozen'], 'there is no other fence';
    like $record->{left}{$other}, qr/error 1062/, 'it is left behind';
    is layout_of($box)->[1], '3 read-only, from 1 as regent_feed_parked, No No', 'parked, and off the feed';
};

for my $kind ([software => 'mariadb', gtid => 1], [software => '8.4', gtid => 1]) {
    scenario "a fed winner has skip_reset_slave (@$kind)" => sub {
        my $box = cluster(@$kind, settings => { skip_reset_slave => 1 });
        my ($primary, $winner, $other) = $box->databases;
        my $monitor = $box->monitor;
        my $before  = settings_of($winner);
        $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
        insert_rows($primary, 5)->crash;
        is $box->await_operation('failover')->{outcome}, 'done', 'the failover';
        is_deeply settings_of($winner), $before, 'the channel is as it was';
        is layout_of($box)->[0], '2 writable, from 1 as repl, No No', 'and stopped';
        is_intact($box, primaries => [$winner], replicas => [$other], rows => 5);
    };
}

scenario 'a winner with skip_reset_slave has fetched from another replica' => sub {
    my $box = cluster(gtid => 1, ssh => 0, sections => { server2 => { skip_reset_slave => 1, candidate_master => 1 } });
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    $winner->sql('STOP SLAVE IO_THREAD');
    $box->await_replicas(insert_rows($primary, 5), $other);
    $primary->crash;
    is $box->await_operation('failover')->{winner}, "$winner",    'it wins';
    is layout_of($box)->[0], '2 writable, from 1 as repl, No No', 'and names its own source again';
    is_intact($box, primaries => [$winner], replicas => [$other], rows => 5);
};

scenario 'the channel that skip_reset_slave leaves is no ring' => sub {
    my $box = cluster(settings => { skip_reset_slave => 1 });
    my ($first, $second, $third) = $box->databases;
    is $box->regent('switch', '--yes', '--to', "$second")->exit_code, 0, 'there';
    $box->await_replicas(insert_rows($second, 5), $first, $third);
    my $file  = $first->sql('FLUSH LOCAL BINARY LOGS')->binlog_position->{file};
    my $purge = sub { ($first->sql("PURGE BINARY LOGS TO '$file'")->rows('SHOW BINARY LOGS'))[0]{Log_name} eq $file };
    wait_until 'the position of the kept channel is purged', $purge;

    is $box->regent('switch', '--yes', '--to', "$first")->exit_code, 0, 'and back';
    is layout_of($box)->[0], '1 writable, from 2 as repl, No No',       'the winner follows nobody';
    insert_rows($first, 5);
    is_intact($box, primaries => [$first], replicas => [$second, $third], rows => 10);
};

scenario 'a primary that was promoted by hand rejoins the server that its channel still names' => sub {
    my ($box, $monitor, $first, $chosen, $other) = watched_cluster();
    keep_away $box, $monitor, paused => sub {
        $first->crash;
        insert_rows($chosen->sql('STOP SLAVE', 'SET GLOBAL read_only = 0'), 5);
    };

    # Its binlog no longer has the place where that channel stands.
    $box->await_replicas($chosen, $other);
    $box->regent('pause');
    $box->rebuild($first, $chosen);
    $box->regent('resume');
    $box->await_replicas(insert_rows($chosen, 5), $first, $other);
    await_rounds($first);
    $chosen->crash;
    is await_promotion($box)->{winner}, "$first", 'the first server wins';
    insert_rows($first, 5);
    $chosen->start;
    is_intact($box, primaries => [$first], replicas => [$chosen, $other], rows => 20);
};

scenario 'a deposed primary that had a channel is rebuilt by hand, under another server' => sub {
    my $box = cluster(
        gtid     => 1,
        settings => { skip_reset_slave => 1, auto_rejoin => 0 },
        sections => { server3          => { candidate_master => 1 } }
    );
    my (undef, $second) = $box->databases;
    is $box->regent('switch', '--yes', '--to', "$second")->exit_code, 0, 'the winner keeps its channel';
    $box->monitor;
    $second->crash;
    my $winner = $box->database(await_promotion($box)->{winner});
    $box->regent('pause');
    $box->refill($second->start, $winner);
    $box->regent('resume');
    ok wait_until('it is a replica', sub { status_of($box)->{servers}[1]{role} eq 'replica' }),
        'it counts as a replica';
};

scenario 'the passive half of a pair loses its channel' => sub {
    my $box = cluster(size => 2);
    my ($active, $passive) = $box->databases;
    lay_out($box, sources => { 1 => 2, 2 => 1 }, writable => [1]);
    my $monitor = $box->monitor;
    await_rounds($active, 2);
    $passive->sql('STOP SLAVE', 'RESET SLAVE ALL');
    await_rounds($active);
    is status_of($box)->{primary}, "$active", 'the active half is still the primary';
};

scenario 'the passive half of a ring is dead when the monitor first starts' => sub {
    my $box = cluster();
    my ($active, $passive, $replica) = $box->databases;
    lay_out($box, sources => { 1 => 2, 2 => 1, 3 => 1 }, writable => [1]);
    $passive->crash;
    my $monitor = $box->start_regent('monitor')->await_output(qr/cannot tell which|watching/);
    like $monitor->output, qr/If \Q$active\E is the primary, stop its replication/, 'it does not guess' or return;
    $active->sql('STOP SLAVE');
    $monitor->await_output(qr/watching \Q$active\E/);
    is scalar $box->history, 0, 'the remedy works, and there is no failover';
    insert_rows($active, 3);
    is_intact($box, primaries => [$active], replicas => [$replica], rows => 3);
};

done_testing;
