package Regent::Test::ProxySQL;

use v5.26;
use warnings;
use experimental 'signatures';

use DBI;
use IO::Socket::IP;
use Path::Tiny 'tempdir';
use Regent::Test::Util qw(checkout descendants end_process free_port has_ended patience spawn wait_until);

use Class::Tiny qw(follows_read_only), {
    writer    => 10,
    reader    => 20,
    ip        => '127.0.0.1',
    user      => 'radmin',                           # ProxySQL lets "admin" in only from its own host
    password  => 'r#a=d m$n',
    directory => sub { tempdir('regent-XXXXXX') },
};

my %VARIABLES = (monitor_username => 'monitor', monitor_password => 'monitor', monitor_read_only_interval => 200);

sub start ($class, $box, %options) {
    my $self = $class->new(%options);
    @$self{qw(owner admin_port port)} = ($$, free_port(), free_port());
    $_->local_sql(q{CREATE USER IF NOT EXISTS monitor IDENTIFIED BY 'monitor'},
        'GRANT REPLICATION CLIENT ON *.* TO monitor')
        for grep { $_->pid } $box->databases;
    $self->restart;
    $self->_set_variables;
    $self->_register($box->databases);
    return $self;
}

sub admin_address ($self) { return $self->ip . ":$self->{admin_port}" }
sub address       ($self) { return $self->ip . ":$self->{port}" }

sub admin ($self, @statements) {
    my $dbh = _connect($self->admin_address, $self->user, $self->password);
    my @rows;
    for my $sql (@statements) {
        my $statement = $dbh->prepare($sql);
        $statement->execute;
        @rows = $statement->{NUM_OF_FIELDS} ? $statement->fetchall_arrayref({})->@* : ();
    }
    return @rows;
}

sub client ($self) { return _connect($self->address, 'app', 'app') }

sub stop   ($self) { return end_process(delete $self->{pid}) }
sub freeze ($self) { return kill STOP => $self->{pid}, descendants($self->{pid}) }
sub thaw   ($self) { return kill CONT => $self->{pid}, descendants($self->{pid}) }

sub restart ($self) {
    my $log = $self->directory->child('log');
    $self->stop;
    $self->{pid} = spawn([$ENV{PROXYSQL} ? $self->_real_command : $self->_stand_in_command], log => "$log");
    wait_until 'ProxySQL answers', sub { has_ended($self->{pid}) || $self->_answers };
    die 'ProxySQL did not start: ' . $log->slurp if has_ended($self->{pid});
    return $self;
}

sub _answers ($self) { return IO::Socket::IP->new($self->address) && $self->admin('SELECT 1') }

sub _connect ($address, $user, $password) {
    my ($host, $port) = split /:/, $address;
    return DBI->connect("dbi:mysql:host=$host;port=$port;mysql_connect_timeout=5;mysql_read_timeout=" . patience,
        $user, $password, { RaiseError => 1, PrintError => 0, AutoInactiveDestroy => 1 });
}

sub _set_variables ($self) {
    return $self->admin(
        map({ "UPDATE global_variables SET variable_value = '$VARIABLES{$_}' WHERE variable_name = 'mysql-$_'" }
            sort keys %VARIABLES),
        'LOAD MYSQL VARIABLES TO RUNTIME',
        'SAVE MYSQL VARIABLES TO DISK'
    );
}

sub _register ($self, $primary, @replicas) {
    my ($writer, $reader) = ($self->writer, $self->reader);
    my $insert = sub ($hostgroup, $database) {
        sprintf q{INSERT INTO mysql_servers (hostgroup_id, hostname, port) VALUES (%d, '%s', %d)},
            $hostgroup, $database->ip, $database->port;
    };
    return $self->admin(
        $insert->($writer, $primary),
        map({ $insert->($reader, $_) } @replicas),
        $self->follows_read_only
        ? "INSERT INTO mysql_replication_hostgroups (writer_hostgroup, reader_hostgroup) VALUES ($writer, $reader)"
        : (),
        'LOAD MYSQL SERVERS TO RUNTIME',
        'SAVE MYSQL SERVERS TO DISK'
    );
}

sub _stand_in_command ($self) {
    return (
        $^X, '-I' . checkout . '/t/lib',
        '-MRegent::Test::ProxySQL::Daemon',
        '-e' => 'Regent::Test::ProxySQL::Daemon->new(@ARGV)->run',
        map { $_ => $self->$_ } qw(directory admin_address address user password writer reader)
    );
}

sub _real_command ($self) {
    my $config = $self->directory->child('proxysql.cnf');
    $config->spew(<<~"END");
        datadir = "${\ $self->directory}"
        admin_variables = {
            admin_credentials = "${\ $self->user}:${\ $self->password}"
            mysql_ifaces = "${\ $self->admin_address}"
        }
        mysql_variables = {
            interfaces = "${\ $self->address}"
            threads = 1
        }
        mysql_users = ({ username = "app", password = "app", default_hostgroup = ${\ $self->writer} })
        mysql_query_rules = (
            { rule_id = 1, active = 1, apply = 1, match_digest = "^SELECT.*FOR UPDATE",
              destination_hostgroup = ${\ $self->writer} },
            { rule_id = 2, active = 1, apply = 1, match_digest = "^SELECT", destination_hostgroup = ${\ $self->reader} }
        )
        END
    return ($ENV{PROXYSQL}, qw(--foreground --no-version-check --config), $config);
}

sub DEMOLISH ($self, @) {
    local $? = $?;
    return $$ == ($self->{owner} // 0) && $self->stop;
}

1;

__END__

=head1 NAME

Regent::Test::ProxySQL - ProxySQL 2.7 in front of a sandbox, or a stand-in for it

=head1 SYNOPSIS

    my $proxy = Regent::Test::ProxySQL->start($box, writer => 10, reader => 20, follows_read_only => 1);
    my @rows  = $proxy->admin('SELECT * FROM runtime_mysql_servers');
    $proxy->client->do('INSERT INTO app.writes VALUES (1, NULL)');

=head1 DESCRIPTION

Runs the program that C<$PROXYSQL> names, and without one the stand-in. The sandbox's first server is the writer and
the others are readers. C<stop> and C<restart> kill it, so only what was saved to disk is left. For a manager in a
lab, give C<< ip => '192.0.2.254' >>, the address of the bridge.

The stand-in has no TLS, prepared statements, session variables, lag checks or pings, and ignores C<max_connections>.
Its only client is C<app>, and its only rule sends a C<SELECT> to the readers.

=cut
