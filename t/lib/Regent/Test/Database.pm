package Regent::Test::Database;

use v5.26;
use warnings;
use experimental 'signatures';

# One real database server.

use DBI;
use Carp 'confess';
use Regent::Test::Util qw(end_process free_port has_ended patience run_or_die wait_until);

use Class::Tiny qw(name software host disk options pid), { port => sub { free_port() } };

use overload
    '""'     => sub ($self, @) { $self->id },
    '=='     => sub ($self, $other, @) { $self->id eq $other->id },
    fallback => 1;

use constant ATTEMPTS => 10;

sub ip        ($self) { return $self->host->ip }
sub id        ($self) { return ($self->ip =~ /:/ ? '[' . $self->ip . ']' : $self->ip) . ':' . $self->port }
sub directory ($self) { return $self->host->directory }
sub datadir   ($self) { return ($self->disk ? $self->disk->mount_point : $self->directory)->child('data') }
sub socket    ($self) { return $self->directory . '/socket' }

sub install ($self, $source = $self->software->template) {
    $self->datadir->remove_tree({ safe => 0 });
    run_or_die('cp', '-a', $source, $self->datadir);
    return $self->sync;
}

# As if it had been left alone for some minutes.
sub sync ($self) {
    $self->disk->sync if $self->disk;
    return $self;
}

sub launch ($self, %overrides) {
    my %options = (
        $self->software->options,
        datadir           => $self->datadir,
        socket            => $self->socket,
        pid_file          => $self->directory . '/pid',
        tmpdir            => $self->directory,
        port              => $self->port,
        bind_address      => $self->ip,
        skip_name_resolve => 1,
        $self->options->%*, %overrides,
    );
    my $file = $self->directory->child('my.cnf');
    $file->spew("[mysqld]\n",
        map { $self->software->translate("$_=$options{$_}\n") } grep { defined $options{$_} } sort keys %options);
    delete $self->{dbh};
    return $self->pid(
        $self->host->start([$self->software->server, "--defaults-file=$file"], log => $self->directory . '/error.log'));
}

sub await_start ($self) {
    wait_until "$self has started", sub { has_ended($self->pid) || $self->dbh }, 120;
    confess "$self did not start:\n" . $self->directory->child('error.log')->slurp if !$self->{dbh};
    return $self;
}

sub start ($self, %overrides) {
    $self->launch(%overrides);
    return $self->await_start;
}

sub crash ($self) {
    end_process($self->pid);
    delete $self->{dbh};
    return $self->pid(undef);
}

sub shut_down ($self) {
    kill TERM => $self->pid;
    return $self->await_end;
}

sub await_end ($self) {
    wait_until "$self has stopped", sub { has_ended($self->pid) };
    $self->crash;
    return $self;
}

sub freeze ($self) { return kill STOP => $self->pid }
sub thaw   ($self) { return kill CONT => $self->pid }

sub session ($self, $user = 'root', $password = '') {
    return DBI->connect(
        'dbi:mysql:mysql_socket=' . $self->socket,
        $user,
        $password,
        {
            RaiseError            => 1,
            PrintError            => 0,
            AutoInactiveDestroy   => 1,
            mysql_connect_timeout => 5,
            mysql_read_timeout    => 2 * patience
        }
    );
}

# Regent ends clients' sessions and makes new ones read-only; the test's own session gets past both.
sub dbh ($self) {
    return $self->{dbh} if $self->{dbh} && $self->{dbh}->ping;
    delete $self->{dbh};
    my $dbh = $self->session;
    $dbh->do('SET SESSION TRANSACTION READ WRITE');
    return $self->{dbh} = $dbh;
}

sub sql ($self, @statements) {
    my $dbh = _despite_kills(sub { $self->dbh });
    $dbh->do($self->software->translate($_)) for @statements;
    return $self;
}

# For changes that must not reach the binlog, also on a read-only server.
sub local_sql ($self, @statements) { return $self->unsealed('SET sql_log_bin = 0', @statements, 'SET sql_log_bin = 1') }

sub unsealed ($self, @statements) {
    my $is_sealed = !$self->software->is_mariadb && $self->value('SELECT @@super_read_only');
    return $self->sql(
        $is_sealed ? ('SET GLOBAL super_read_only = 0', @statements, 'SET GLOBAL super_read_only = 1') : @statements);
}

sub rows ($self, $sql) { return $self->_read(selectall_arrayref => $sql, { Slice => {} })->@* }

sub value ($self, $sql) { return (($self->_read(selectall_arrayref => $sql, {})->[0]) // [])->[-1] }

sub column ($self, $sql) { return $self->_read(selectcol_arrayref => $sql, {})->@* }

sub replication ($self, $channel = undef) {
    my $which =
         !$channel                    ? 'SLAVE STATUS'
        : $self->software->is_mariadb ? "SLAVE '$channel' STATUS"
        :                               "SLAVE STATUS FOR CHANNEL '$channel'";
    my ($row) = $self->rows("SHOW $which");
    return $row && { map { s/Source/Master/gr =~ s/Replica_/Slave_/r => $row->{$_} } keys %$row };
}

sub binlog_position ($self) {
    my ($status) = $self->rows('SHOW MASTER STATUS');
    return { file => $status->{File}, pos => $status->{Position} };
}

sub reset_binlog ($self) {
    my $has_new_words = $self->software->is_modern && $self->software->name > 8.1;
    return $self->sql($has_new_words ? 'RESET BINARY LOGS AND GTIDS' : 'RESET MASTER');
}

# For a server that is down.
sub cut_binlog ($self, $end) {
    truncate $self->datadir->child($end->{file}), $end->{pos} or confess "truncate: $!";
    return $self;
}

sub is_writable ($self) { return !$self->value('SELECT @@read_only') }

sub follows ($self, $source, $channel = undef) {
    my $status = $self->replication($channel) // return 0;
    return $status->{Master_Server_Id} == $source->options->{server_id}
        && "@$status{qw(Slave_IO_Running Slave_SQL_Running)}" eq 'Yes Yes';
}

sub has_reached ($self, $source, $what = 'executed', $channel = undef) {
    my ($end, $status) = ($source->binlog_position, $self->replication($channel));
    return "@$end{qw(file pos)}" eq join ' ', $what eq 'received'
        ? @$status{qw(Master_Log_File Read_Master_Log_Pos)}
        : @$status{qw(Relay_Master_Log_File Exec_Master_Log_Pos)};
}

sub checksums ($self) {
    my @tables = $self->column(
        q{SELECT CONCAT('app.', table_name) FROM information_schema.tables WHERE table_schema = 'app' ORDER BY 1});
    return { map { $_ => $self->value("CHECKSUM TABLE $_") } @tables };
}

sub _read ($self, $method, $sql, $attributes) {
    return _despite_kills(sub { $self->dbh->$method($self->software->translate($sql), $attributes) });
}

# Regent may end the session at any moment, and a demotion with a rejoin does so several times in a row.
sub _despite_kills ($repeatable) {
    for (2 .. ATTEMPTS) {
        return eval { $repeatable->() } // next;
    }
    return $repeatable->();
}

1;
