#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use List::Util 'max';
use Path::Tiny 'path';
use Test::More;
use Regent::Test;
use Regent::Test::Util qw(certificates descendants);

sub peak_megabytes ($pid) { return (path("/proc/$pid/status")->slurp =~ /VmHWM:\s+(\d+)/)[0] / 1024 }

my %special = (
    mariadb => [
        { log_bin_compress => 1, log_bin_compress_min_len => 10 },
        'SET gtid_domain_id = 5',
        'CREATE TABLE app.independent (id INT PRIMARY KEY) SELECT 1 AS id',
        'SET gtid_domain_id = 0'
    ],
    '8.4' => [
        { binlog_transaction_compression => 1 },
        q{SET gtid_next = 'AUTOMATIC:tagged'},
        'INSERT INTO app.writes VALUES (7, NULL)',
        q{SET gtid_next = 'AUTOMATIC'}
    ],
);

for my $software (sort keys %special) {
    subtest "$software: compression, XA, MyISAM, CREATE ... SELECT, and another domain or a tag, through the feed" =>
        sub {
        my ($options, @statements) = $special{$software}->@*;
        my $box = sandbox(software => $software, gtid => 1, workers => 4, options => $options);
        my ($primary, $winner, $other) = $box->databases;
        my $monitor = $box->monitor;
        $_->sql('STOP SLAVE IO_THREAD') for $winner, $other;
        $primary->sql(
            'CREATE TABLE app.plain (id INT) ENGINE = MyISAM',
            'INSERT INTO app.plain VALUES (1), (2)',
            @statements,
            q{XA START 'a'},
            q{INSERT INTO app.writes VALUES (1, REPEAT('x', 5000))},
            q{XA END 'a'},
            q{XA PREPARE 'a'},
            q{XA COMMIT 'a'},
            q{XA START 'b'},
            'INSERT INTO app.writes VALUES (2, NULL)',
            q{XA END 'b'},
            q{XA COMMIT 'b' ONE PHASE},
            'CREATE TABLE app.copied (PRIMARY KEY (id)) SELECT * FROM app.writes',
        );
        like $box->regent('check')->stdout, qr/app\.plain cannot be rolled back/, 'check warns of MyISAM'
            if $software eq 'mariadb';
        my $checksums = $primary->checksums;
        $primary->sql(q{XA START 'c'}, 'INSERT INTO app.writes VALUES (3, NULL)', q{XA END 'c'}, q{XA PREPARE 'c'})
            ->crash;
        is $box->await_operation('failover')->{verdict}{name}, 'lossless', 'lossless' or diag $monitor->output;
        is_deeply $winner->checksums, $checksums, 'the new primary has what the old one had';
        $winner->sql(q{XA COMMIT 'c'});
        is $winner->value('SELECT COUNT(*) FROM app.writes WHERE id = 3'), 1,
            'a prepared transaction can be committed there';

        # Domains are applied side by side, so the position alone does not show that each is through.
        wait_until 'every table is there', sub { keys $other->checksums->%* == keys %$checksums };
        is_intact($box, primaries => [$winner], replicas => [$other]);
        };
}

subtest 'an event of 200 MB passes in constant memory' => sub {
    my $box = sandbox(size => 2, options => { innodb_log_file_size => '600M' });
    my ($primary, $winner) = $box->databases;
    my $monitor = $box->monitor;
    $winner->sql('STOP SLAVE IO_THREAD');
    $primary->sql(q{INSERT INTO app.writes VALUES (1, REPEAT('0123456789', 20000000))});
    my $checksums = $primary->checksums;
    $primary->crash;
    $box->await_operation('failover');
    is_deeply $winner->checksums, $checksums, 'it arrives whole';
    my @helpers = grep { path("/proc/$_/cmdline")->slurp =~ /regent-helper/ }
        map { descendants($_->host->sshd_pid) } $box->databases;
    is scalar @helpers, 2, 'both helpers are measured';
    cmp_ok max(map { peak_megabytes($_) } $monitor->pid, @helpers), '<', 80, 'no process of Regent held it';
};

subtest 'a parallel applier that was killed with gaps' => sub {
    my $box = sandbox(
        software => '8.0',
        workers  => 4,
        options  => { replica_preserve_commit_order => 0, binlog_transaction_dependency_tracking => 'WRITESET' },
        sections => { server2                       => { candidate_master => 1 } }
    );
    my ($primary, $winner, $other) = $box->databases;
    my $monitor = $box->monitor;
    my $brake   = $winner->sql('SET GLOBAL super_read_only = 0')->session;
    $brake->do($_) for 'SET sql_log_bin = 0', 'BEGIN', 'INSERT INTO app.writes VALUES (0, NULL)';
    insert_rows($primary->sql('INSERT INTO app.writes VALUES (0, NULL)'), 20);
    wait_until 'later transactions have overtaken the first', sub {
        $winner->value('SELECT COUNT(*) FROM app.writes')
            && $winner->value(q{SELECT COUNT(*) FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'});
    };
    $winner->dbh->do(
        'KILL '
            . $winner->value(
            q{SELECT trx_mysql_thread_id FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'})
    );
    wait_until 'the applier has stopped', sub { $winner->replication->{Slave_SQL_Running} eq 'No' };
    $brake->disconnect;
    $primary->crash;
    my $record = $box->await_operation('failover');
    my $next   = $box->database($record->{winner});
    $box->regent('rejoin', 'server2', '--yes') if $next ne $winner;
    is_intact($box, primaries => [$next], replicas => [grep { $_ ne $next } $winner, $other], rows => 20);
    is $winner->value('SELECT COUNT(*) FROM app.writes'), 21, 'the gap is closed, and nothing is applied twice';
};

subtest 'encrypted logs' => sub {
    my $keys = Path::Tiny->tempfile;
    $keys->spew('1;' . 'ab' x 32 . "\n");
    my $box = sandbox(
        gtid     => 1,
        semisync => 1,
        sections => { server3 => { candidate_master => 1 } },
        options  =>
            { plugin_load_add => 'file_key_management', file_key_management_filename => "$keys", encrypt_binlog => 1 }
    );
    my ($primary, $ahead, $candidate) = $box->databases;
    like $box->regent('check')->stdout, qr/its logs are encrypted: .*cannot be rescued/, 'check says what is given up';
    my $monitor = $box->monitor;
    $candidate->sql('STOP SLAVE IO_THREAD');
    insert_rows($primary, 20)->crash;
    is $box->await_operation('failover')->{peer}, "$ahead", 'the winner catches up by GTID';
    is_intact($box, primaries => [$candidate], replicas => [$ahead], rows => 20);
};

for my $software ('mariadb', in_full('8.4')) {
    subtest "$software: scheduled events move with the primary" => sub {
        my $box = sandbox(software => $software, gtid => 1, options => { event_scheduler => 'OFF' });
        my ($first, $second, $third) = $box->databases;
        $first->sql(
            'SET GLOBAL event_scheduler = ON',
            'CREATE TABLE app.ticks (server INT, who VARCHAR(99))',
            'CREATE DEFINER = app EVENT app.`on ``one` ON SCHEDULE EVERY 1 SECOND DO INSERT INTO app.ticks VALUES (@@server_id, CURRENT_USER())',
            'CREATE EVENT app.off ON SCHEDULE EVERY 1 SECOND DISABLE DO DELETE FROM app.ticks'
        );
        my $enabled = sub ($database)
        { [$database->column(q{SELECT event_name FROM information_schema.events WHERE status = 'ENABLED'})] };
        my $monitor = $box->monitor;
        is $box->regent('switch', '--yes', '--to', 'server2')->exit_code, 0, 'switched';
        wait_until 'it runs there', sub { $second->value('SELECT COUNT(*) FROM app.ticks WHERE server = 2') };
        is_deeply [map { $enabled->($_) } $box->databases], [[], ['on `one'], []],
            'exactly that event runs, and only there';
        $second->crash;
        is $box->await_operation('failover')->{outcome}, 'done', 'failed over';
        my $winner = $first->is_writable ? $first : $third;
        my $before = $winner->value('SELECT COUNT(*) FROM app.ticks');
        wait_until 'it runs there', sub { $winner->value('SELECT COUNT(*) FROM app.ticks') > $before };
        is_deeply [$winner->column('SELECT DISTINCT who FROM app.ticks')], ['app@%'], 'under its own definer';
        $winner->sql('SET GLOBAL event_scheduler = OFF');
        is_intact($box, primaries => [$winner], replicas => [grep { $_ ne $winner } $first, $third]);
    };

    subtest "$software: errant transactions are named, cannot hang a failover, and are repaired" => sub {
        my $box =
            sandbox(software => $software, gtid => 1, size => 4, sections => { server2 => { candidate_master => 1 } });
        my ($primary, $errant, $winner, $other) = $box->databases;
        $errant->unsealed('CREATE DATABASE stray', 'FLUSH LOCAL BINARY LOGS');
        $errant->sql("PURGE BINARY LOGS TO '${\ $errant->binlog_position->{file}}'");
        like $box->regent('check')->stdout,
            qr/\Q$errant\E: it has transactions that the primary lacks: \S+\n.*regent repair --errant/,
            'check names them';
        my $monitor = $box->monitor;
        $primary->crash;
        like $box->await_operation('failover')->{passed_over}{$errant}, qr/errant|which is purged there/,
            'the replica comes last';
        insert_rows($winner, 5);

        like $box->regent('repair', '--errant', { input => "no\n" })->stdout,
            qr/Plan: +log empty transactions on \Q$winner/, 'the plan comes first';
        my $repair = $box->regent('repair', '--errant', { input => "yes\n" });
        is $repair->exit_code, 0, 'repaired' or diag $repair->output;
        like $box->regent('check')->stdout, qr/\A(?!.*that the primary lacks).*Partition:/s, 'check finds none';
        insert_rows($winner, 5);
        is $box->regent('switch', '--yes', '--to', 'server2')->exit_code, 0, 'and the replica can be promoted';
        insert_rows($errant, 5);
        is_intact($box, primaries => [$errant], replicas => [$winner, $other], rows => 15);
    };

    subtest "$software: TLS to the servers and in replication" => sub {
        my ($tls, $foreign) = map { certificates() } 1, 2;
        my $box = sandbox(
            software => $software,
            options  => { ssl_ca => "$tls/ca.pem", ssl_cert => "$tls/server.pem", ssl_key => "$tls/server.key" }
        );
        my ($primary, $second, $third) = $box->databases;
        $_->local_sql('ALTER USER regent REQUIRE SSL', 'ALTER USER repl REQUIRE SSL') for $box->databases;
        $box->attach(
            $_->sql('STOP SLAVE'), $primary,
            MASTER_SSL                    => 1,
            MASTER_SSL_CA                 => "'$tls/ca.pem'",
            MASTER_SSL_VERIFY_SERVER_CERT => 1,
            MASTER_HEARTBEAT_PERIOD       => 7
        ) for $second, $third;
        $box->directory->child('password')->spew_raw($box->password . "\n");
        $box->write_config(
            ssl_ca        => "$foreign/ca.pem",
            password      => undef,
            password_file => $box->directory->child('password')
        );
        like $box->regent('check')->stdout, qr/cannot be reached: .*(?:SSL|TLS)/,
            'a certificate from another authority is refused';

        my $monitor = $box->write_config(ssl_ca => "$tls/ca.pem")->monitor;
        is $box->regent('switch', '--yes', '--to', 'server2')->exit_code, 0, 'switched';
        $_->sql('STOP SLAVE IO_THREAD') for $primary, $third;
        insert_rows($second, 5)->crash;
        my $winner = $box->database($box->await_operation('failover')->{winner});
        $second->start;
        my @replicas = grep { $_ ne $winner } $box->databases;
        is_intact($box, primaries => [$winner], replicas => \@replicas, rows => 5);
        is_deeply [$_->replication->@{qw(Master_SSL_Allowed Master_SSL_Verify_Server_Cert Master_SSL_CA_File)}],
            ['Yes', 'Yes', "$tls/ca.pem"], "$_ verifies its source"
            for @replicas;
    };
}

subtest 'TLS is never silently dropped' => sub {
    my $box = sandbox(size => 2, ssh => 0, settings => { ssl => 1 });
    like $box->regent('check')->stdout, qr/offers no TLS|SSL is required/, 'a server without it is refused';
};

subtest 'lag comes from the best source at hand' => sub {
    my $box = sandbox(software => '8.4', gtid => 1, size => 2, ssh => 0, workers => 2);
    my ($primary, $replica) = $box->databases;
    my $lag = sub { [$box->regent('status', '--json')->json->{servers}[1]->@{qw(lag_source lag)}] };
    $primary->sql(
        'CREATE TABLE app.heartbeat (ts VARCHAR(26), server_id INT PRIMARY KEY)',
        q{INSERT INTO app.heartbeat VALUES ('2027-01-01T00:00:00.000000', 1)}
    );
    $box->await_replicas($primary, $replica);
    is_deeply $lag->(), [commit_timestamps => 0], 'commit timestamps';

    my $brake = $replica->session;
    $brake->do('LOCK TABLES app.heartbeat READ');
    $primary->sql(q{UPDATE app.heartbeat SET ts = '2027-01-01T00:01:30.500000'});
    ok wait_until('the lag shows', sub { $lag->()->[1] >= 0.5 }), 'which grow while a transaction waits';
    $replica->dbh->do("KILL $brake->{mysql_thread_id}");
    $box->await_replicas($primary, $replica);

    $replica->sql('STOP SLAVE');
    is_deeply $lag->(), [positions => 0], 'positions, with replication stopped';
    $primary->sql(q{UPDATE app.heartbeat SET ts = '2027-01-01T00:02:00.000000'});
    $_->local_sql('GRANT SELECT ON app.heartbeat TO regent') for $box->databases;
    $box->write_config(heartbeat_table => 'app.heartbeat');
    is_deeply $lag->(), [heartbeat => 29.5], 'a heartbeat table';
};

done_testing;
