#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Host;
use Regent::Test::Scenario 'staggered_crash';
use Regent::Test::Util 'run_or_die';

sub relay_files ($replica) { return scalar $replica->datadir->children(qr/\Arelay\.\d+\z/) }

for my $software ('mariadb', in_full('8.4')) {
    subtest "$software: purging keeps what a lagging replica needs" => sub {
        my $box = sandbox(software => $software);
        my ($primary, $donor, $laggard) = $box->databases;
        my @purge = (
            'regent-node',                    'purge-relay-logs',
            '--user=root',                    '--socket=' . $donor->socket,
            '--workdir=' . $donor->directory, '--client-bindir=' . $donor->software->base . '/bin'
        );
        my $write = sub { insert_rows($primary->sql('FLUSH LOCAL BINARY LOGS'), 5) for 1 .. 3 };
        $write->();
        $box->await_replicas($primary, $donor, $laggard);
        $laggard->sql('STOP SLAVE IO_THREAD');
        $write->();
        $box->await_replicas($primary, $donor);

        my $before = relay_files($donor);
        like $box->command(@purge)->finish->stderr, qr/no monitor has left word/, 'without a monitor it refuses';
        is relay_files($donor), $before, 'and removes nothing';

        my $monitor = $box->monitor;
        wait_until 'the note is there', sub { my @notes = glob $donor->directory . '/regent-*/*.needed' };
        my $purge = $box->command(@purge)->finish;
        like $purge->output, qr/script started\..*Removed [1-9].*All relay log purging operations succeeded\.\n\z/s,
            'with one, it purges';
        is $donor->value('SELECT @@relay_log_purge'), 0, 'and leaves relay_log_purge off';
        $write->();
        $box->await_replicas($primary, $donor);

        $primary->host->stop_sshd;
        $primary->crash;
        $box->await_operation('failover');
        is_intact($box, primaries => [$donor], replicas => [$laggard], rows => 45);

        my @force = map { s/server2/server3/r } @purge;
        insert_rows($donor->sql('FLUSH LOCAL BINARY LOGS'), 1) for 1 .. 3;
        $box->await_replicas($donor, $laggard);
        is $box->command(@force, '--force')->exit_code, 0, '--force needs no note';
        cmp_ok relay_files($laggard), '<=', 2, 'and leaves only what the server keeps';
    };
}

for my $software ('mariadb', in_full('8.4')) {
    subtest "$software: prefetch reads the rows that the applier is about to change, and changes nothing" => sub {
        my $box = sandbox(software => $software, size => 2, ssh => 0);
        my ($primary, $replica) = $box->databases;
        $primary->sql(
            q{CREATE TABLE app.wide (price DECIMAL(12, 3), at DATETIME(3), kind ENUM('a', 'b'), bits BIT(10), note TEXT, code CHAR(100), ratio DOUBLE,}
                . ' name VARCHAR(300), id INT, PRIMARY KEY (name, id))',
            map { "INSERT INTO app.wide VALUES (1.5, NOW(), 'b', 5, 'text', 'c', NULL, 'it''s', -$_)" } 1 .. 6
        );
        $box->await_replicas($primary, $replica);
        $replica->sql('STOP SLAVE SQL_THREAD', q{SET GLOBAL log_output = 'TABLE'}, 'SET GLOBAL general_log = 1');
        $primary->sql(
            'UPDATE app.wide SET ratio = 1 WHERE id > -4',
            'DELETE FROM app.wide WHERE id = -4',
            q{SET binlog_format = 'STATEMENT'},
            q{UPDATE app.wide SET ratio = 2 WHERE name = 'it''s' AND id = -5},
            'DELETE FROM app.wide WHERE id = -ABS(6)'
        );
        my $before   = [$replica->checksums, $replica->binlog_position];
        my $prefetch = $box->command(
            qw(regent-node prefetch --user=root --until-idle),
            '--socket=' . $replica->socket,
            '--client-bindir=' . $replica->software->base . '/bin'
        );
        my $reads =
            sub { $replica->column(q{SELECT argument FROM mysql.general_log WHERE argument LIKE 'DO (SELECT%'}) };
        wait_until 'it has read ahead', sub { $reads->() == 5 };
        is_deeply [map { $replica->value(s/\ADO \(SELECT COUNT\(.*?\)\)(.*)\)\z/SELECT COUNT(*) $1/sr) } $reads->()],
            [(1) x 5], 'each read finds its row';
        is_deeply [$replica->checksums, $replica->binlog_position], $before, 'nothing was written';
        $replica->sql('START SLAVE SQL_THREAD');
        like $prefetch->finish->stdout, qr/^4 rows and 1 statements read ahead, 1 events skipped/m,
            'it ends with its counts';
    };
}

subtest 'save-binlogs' => sub {
    my $box = sandbox(size => 2, ssh => 0);
    my ($primary, $replica) = $box->databases;
    my ($start,   $relay)   = ($primary->binlog_position, $replica->replication);
    insert_rows($primary->sql('FLUSH BINARY LOGS'), 2) for 1, 2;
    $box->await_replicas($primary, $replica);
    my $save = sub ($database, $file, $pos, $name, @more) {
        $box->command(
            'regent-node',   'save-binlogs', '--binlog-dir', '/nowhere,' . $database->datadir,
            '--start-file',  $file,          '--start-pos',  $pos,
            '--output-file', $box->directory->child($name), @more
        )->finish;
    };
    is $save->($primary, @$start{qw(file pos)}, 'binlog')->exit_code, 0, 'from a binlog';
    is $save->($replica, @$relay{qw(Relay_Log_File Relay_Log_Pos)}, 'relay', '--relay')->exit_code, 0,
        'from a relay log';
    is scalar(() = run_or_die('mysqlbinlog', '--no-defaults', '-v', $box->directory->child($_)) =~ /### INSERT/g), 4,
        "mysqlbinlog finds the rows in $_"
        for qw(binlog relay);
    is $save->($primary, $primary->binlog_position->@{qw(file pos)}, 'none')->exit_code, 10, 'nothing to save';
    like $save->($primary, @$start{qw(file pos)}, 'binlog')->stderr, qr/does not exist yet/, 'no file is overwritten';
    like $save->($primary, $start->{file}, 5, 'bad')->stderr, qr/damaged at byte 5/, 'a wrong position is an error';
};

subtest 'the hosts have only perl-base' => sub {
    needs(q{Debian's perl-base}, scalar grep { m{/perl-base\z} } @INC);
    staggered_crash(host_env => Regent::Test::Host::ONLY_PERL_BASE);
};

done_testing;
