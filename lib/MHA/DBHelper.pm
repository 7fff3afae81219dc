package MHA::DBHelper;

use v5.26;
use warnings;
use experimental 'signatures';

use DBI;
use Regent::Node::ReadOnly 'means_read_only';

sub new ($class, @) { return bless { dbh => undef, connection_id => undef }, $class }

sub connect ($self, $host, $port, $user, $password, $raise_error = 0, $attempts = 2, @)
{    ## no critic (ProhibitManyArgs)
    my $source = 'dbi:mysql:host=' . ($host =~ /:/ ? "[$host]" : $host) . ";port=$port;mysql_connect_timeout=4";
    delete $self->{dbh};
    $self->{dbh} ||= DBI->connect($source, $user, $password, { PrintError => 0 }) for 1 .. $attempts || 2;
    die "cannot connect to $host:$port: " . DBI->errstr . "\n" if !$self->{dbh} && $raise_error;
    return undef if !$self->{dbh};    ## no critic (ProhibitExplicitReturnUndef)
    $self->{dbh}{RaiseError} = $raise_error ? 1 : 0;
    $self->{connection_id} = $self->{dbh}{mysql_thread_id};
    return $self->{dbh};
}

sub disconnect ($self, @) { return (delete $self->{dbh} // return)->disconnect }

sub execute ($self, $sql, $values = undef, @) {
    my $rows = $self->{dbh}->do($sql, undef, ($values // [])->@*);
    return !defined $rows ? $self->{dbh}->errstr || 1 : $rows > 0 ? 1 : 0;
}

sub disable_log_bin_local ($self, @) { return $self->execute('SET sql_log_bin = 0') }
sub enable_log_bin_local  ($self, @) { return $self->execute('SET sql_log_bin = 1') }
sub enable_read_only      ($self, @) { return $self->is_read_only ? 0 : $self->execute('SET GLOBAL read_only = 1') }
sub disable_read_only     ($self, @) { return $self->is_read_only ? $self->execute('SET GLOBAL read_only = 0') : 0 }

sub is_read_only ($self, @) {
    my $value = $self->{dbh}->selectrow_array('SELECT @@global.read_only');
    return defined $value ? means_read_only($value) : undef;
}

sub rename_user ($self, $from, $to, @) { return $self->execute(q{RENAME USER ?@'%' TO ?@'%'}, [$from, $to]) }

sub get_variable ($self, $sql, @) { return ($self->{dbh}->selectrow_hashref($sql) // {})->{Value} }

sub kill_threads ($self, @threads) {
    my $dbh      = $self->{dbh};
    my $is_fatal = $dbh->{RaiseError};
    local $dbh->{RaiseError} = 0;
    for my $thread (@threads) {
        next                    if $dbh->do('KILL ' . int $thread->{Id}) || $dbh->err == 1094;
        die $dbh->errstr . "\n" if $is_fatal;
    }
    return 0;
}

sub show_master_status ($self, @) {
    my $dbh = $self->{dbh};
    my $sql = $dbh->{mysql_serverversion} >= 80_200
        && $dbh->{mysql_serverinfo} !~ /MariaDB/ ? 'SHOW BINARY LOG STATUS' : 'SHOW MASTER STATUS';
    return ($dbh->selectrow_hashref($sql) // return)
        ->@{qw(File Position Binlog_Do_DB Binlog_Ignore_DB Executed_Gtid_Set)};
}

1;

__END__

=head1 NAME

MHA::DBHelper - the database helper that MHA hooks load, as Regent provides it

=head1 SYNOPSIS

    my $server = MHA::DBHelper->new;
    $server->connect($ip, $port, $user, $password, 1);    # 1: errors die
    $server->disable_read_only;

=head1 DESCRIPTION

Methods that change something return 0 on success, and otherwise the error text or 1: C<execute($sql, \@values)> (which
counts affected rows as a failure), C<disable_log_bin_local>, C<enable_log_bin_local>, C<enable_read_only>,
C<disable_read_only>, C<rename_user($from, $to)> and C<kill_threads(@processlist_rows)>.

C<is_read_only>, C<get_variable($sql)> and C<show_master_status> read. C<< ->{dbh} >> is the DBI handle, and
C<< ->{connection_id} >> its id on the server.

=cut
