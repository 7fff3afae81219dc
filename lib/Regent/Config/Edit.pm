package Regent::Config::Edit;

use v5.26;
use warnings;
use experimental 'signatures';

# Creates a config, and adds and removes a server's section. Everything else in the file stays byte for byte, and the change is atomic.

use Exporter 'import';
use Fcntl qw(LOCK_EX O_CREAT O_EXCL O_WRONLY);
use IO::Handle;
use List::Util qw(first pairs);
use Path::Tiny 'path';
use Regent::Config::File;
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(add_section check_writable create_file remove_section section_text);

sub section_text ($name, @settings) {
    fail(usage => 'a name or value holds a line break') if grep { /[\r\n]/ } $name, @settings;
    return join '', "[$name]\n", map { $_->key . '=' . $_->value . "\n" } pairs @settings;
}

sub create_file ($file, $text) {
    sysopen my $handle, $file, O_WRONLY | O_CREAT | O_EXCL, oct 600 or fail(usage => "cannot create $file: $!");
    return if print {$handle} $text and close $handle;
    my $error = "$!";
    unlink $file;
    return fail(store => "cannot write $file: $error");
}

sub check_writable ($file) {
    my $directory = path($file)->realpath->parent;
    return -w $directory
        || fail(usage =>
            "$file cannot be edited, since this user may not write in $directory. Allow that, or run this as root");
}

sub add_section ($file, $name, @settings) {
    return _edit(
        $file,
        sub ($lines, $newline) {
            fail(usage => "$file already has a section [$name]") if defined _header($lines, $name);
            $lines->[-1] .= $newline                             if @$lines && $lines->[-1] !~ /\n\z/;
            push @$lines, map { "$_$newline" } '', split /\n/, section_text($name, @settings);
        }
    );
}

# False if there is no such section. Comments after its last setting belong to what follows.
sub remove_section ($file, $name) {
    return _edit(
        $file,
        sub ($lines, $) {
            my $start = _header($lines, $name)                                       // return 0;
            my $next  = (first { $lines->[$_] =~ /\A\s*\[/ } $start + 1 .. $#$lines) // @$lines;
            my $end   = first { $lines->[$_] !~ m{\A\s*(?:\z|[#;]|//)} } reverse $start .. $next - 1;
            $end++ if $end < $#$lines && $lines->[$end + 1] !~ /\S/ && ($start == 0 || $lines->[$start - 1] !~ /\S/);
            return scalar splice @$lines, $start, $end - $start + 1;
        }
    );
}

sub _header ($lines, $name) {
    return first { $lines->[$_] =~ /\A(?:\xef\xbb\xbf)?\s*\[\s*\Q$name\E\s*\]/ } 0 .. $#$lines;
}

sub _edit ($file, $change) {
    Regent::Config::File->read_file($file);
    my $path = path($file)->realpath;
    flock my $directory = $path->parent->filehandle('<'), LOCK_EX;
    my @lines = $path->lines_raw;
    $change->(\@lines, @lines && $lines[0] =~ /\r\n\z/ ? "\r\n" : "\n") or return 0;
    Regent::Config::File->read_text(join('', @lines) =~ s/\A\xef\xbb\xbf//r, "the edited $file,");

    my ($mode, $owner, $group) = (stat $path)[2, 4, 5];
    my $copy   = eval { $path->parent->tempfile('.regent-XXXXXX') } // fail(store => "cannot write beside $file: $!");
    my $handle = $copy->openw_raw;
    print {$handle} @lines;
    chown $owner, $group, $handle;
    ($handle->flush && $handle->sync && chmod($mode & oct 7777, $handle) && rename $copy, $path)
        or fail(store => "cannot write $file: $!");
    return 1;
}

1;
