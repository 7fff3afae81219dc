package Regent::Test::Scenario;

use v5.26;
use warnings;
use experimental 'signatures';

# The runs that every server version must pass, in every mode. t/ runs a cross-section, xt/ all of them.

use Exporter 'import';
use Test::More;
use Regent::Test;
use Regent::Test::Proxy;
use Regent::Test::Util 'run_or_die';

our @EXPORT_OK = qw(staggered_crash relay_logs_only switches);

sub _rotate ($primary) { return $primary->sql('FLUSH LOCAL BINARY LOGS') }

# The link of $replica is cut inside a transaction, so that its relay log ends with a fragment.
sub _leave_fragment ($box, $primary, $replica) {
    my $proxy = Regent::Test::Proxy->start($primary->port, 600_000);
    $box->await_replicas($primary, $replica);
    $replica->sql('STOP SLAVE');
    $box->attach($replica, $primary, MASTER_PORT => $proxy->port);
    $box->await_replicas($primary, $replica);
    my $start = $primary->binlog_position;

    $primary->sql(
        'CREATE TABLE app.large (id INT PRIMARY KEY, body LONGBLOB)',                 'BEGIN',
        map({ "INSERT INTO app.large VALUES ($_, '${\ ('x' x 100_000)}')" } 1 .. 20), 'COMMIT'
    );
    wait_until 'part of the transaction has arrived',
        sub { $replica->replication->{Read_Master_Log_Pos} > $start->{pos} + 400_000 };
    return $proxy;
}

# The preferred candidate is furthest behind, with half a transaction; the last commits are only on the primary.
sub staggered_crash (%options) {
    my $box = sandbox(%options, size => 3, sections => { server3 => { candidate_master => 1 } });
    my ($primary, $ahead, $candidate) = $box->databases;
    my $monitor = $box->monitor;
    my $writer  = $box->writer(2, pause => 0.005);
    $writer->await_acks(10);
    $writer->stop;

    my $proxy = _leave_fragment($box, $primary, $candidate);
    my $load  = $box->writer(2, pause => 0.005);
    insert_rows($primary, 20);
    $primary->sql(
        'SET @v = 7',
        'CREATE TABLE app.counted (id INT AUTO_INCREMENT PRIMARY KEY, v INT)',
        'INSERT INTO app.counted (v) VALUES (@v)'
    );
    _rotate($primary);
    insert_rows($primary, 20);
    $ahead->sql('STOP SLAVE IO_THREAD');
    _rotate($primary);
    insert_rows($primary, 20);
    $primary->crash;
    $proxy->stop;

    my $record = $box->await_operation('failover');
    is $record->{outcome},       'done',       'the failover is done' or diag $monitor->output;
    is $record->{winner},        "$candidate", 'the preferred candidate won';
    is $record->{verdict}{name}, 'lossless',   'the verdict is lossless';
    is_intact($box, writer => $load, primaries => [$primary, $candidate], replicas => [$ahead], rows => 60);
    is scalar($writer->missing_on($candidate)),             0,      'the earlier writes are there too';
    is $candidate->value('SELECT COUNT(*) FROM app.large'), 20,     'the half-received transaction is whole';
    is $ahead->replication->{Master_User},                  'repl', 'the fed replica has its own account again';

    my $text = run_or_die($primary->software->tool('mysqlbinlog'),
        '--no-defaults', '--base64-output=decode-rows', $record->{extracts}[0]{path});
    like $text,                    qr/CREATE TABLE app\.counted/, 'mysqlbinlog reads the kept copy';
    unlike $monitor->stop->output, qr/ at \S+ line \d+/,          'Perl warned of nothing';
    return;
}

# The primary's host is gone. The candidate is furthest behind, and only an acker's relay logs have the rest.
sub relay_logs_only (%options) {
    my $box = sandbox(
        %options,
        size     => 4,
        semisync => 1,
        options  => { max_relay_log_size => 16_384, ($options{options} // {})->%* },
        sections => { server3            => { candidate_master => 1 } }
    );
    my ($primary, $ahead, $candidate, $middle) = $box->databases;
    my $monitor = $box->monitor;
    my $writer  = $box->writer(2, pause => 0.005);
    insert_rows($primary, 50);
    $candidate->sql('STOP SLAVE IO_THREAD');
    insert_rows($primary, 50);
    _rotate($primary);
    insert_rows($primary, 50);
    $middle->sql('STOP SLAVE IO_THREAD');
    $ahead->sql('STOP SLAVE SQL_THREAD');
    _rotate($primary);
    insert_rows($primary, 100);
    $primary->host->stop_sshd;
    $primary->crash;

    my $record = $box->await_operation('failover');
    is $record->{outcome},       'done',       'the failover is done' or diag $monitor->output;
    is $record->{winner},        "$candidate", 'the preferred candidate won';
    is $record->{verdict}{name}, 'lossless',   'semi-sync proves it lossless';
    like $record->{extracts}[0]{source}, qr/relay log of \Q$ahead/, 'the difference came from a relay log';
    is_intact($box, writer => $writer, primaries => [$primary, $candidate], replicas => [$ahead, $middle], rows => 250);
    is $candidate->value(q{SHOW STATUS LIKE 'Rpl_semi_sync_master_status'}), 'ON',
        'the new primary waits for acknowledgements';
    return;
}

# Round the cluster under 16 writers, with binlogs rotated and purged in between, and no SSH.
sub switches ($count, %options) {
    my $box = sandbox(%options, ssh => 0);
    $box->write_config(repl_password => $box->repl_password) if $box->software =~ /mariadb/;
    my @ring      = $box->databases;
    my $writer    = $box->writer(16, pause => 0.1, retry => 0.01);
    my @primaries = $ring[0];
    for my $round (1 .. $count) {
        $writer->await_acks(16, $ring[0]);
        push @ring, shift @ring;
        my $switch = $box->regent('switch', '--yes', '--wait', 60, '--to', $ring[0]->name);
        is $switch->exit_code, 0, "switch $round, to $ring[0]" or return diag $switch->output;
        push @primaries, $ring[0];
        my $file = $ring[0]->binlog_position->{file};
        _rotate($_) for @ring;
        $ring[0]->sql("PURGE BINARY LOGS TO '$file'");
    }
    return is_intact($box, writer => $writer, primaries => \@primaries, replicas => [@ring[1 .. $#ring]]);
}

1;
