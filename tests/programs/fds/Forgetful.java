import java.io.FileInputStream;
import java.nio.file.Files;
import java.nio.file.Path;

public class Forgetful {
    static FileInputStream kept;

    public static void main(String[] arguments) throws Exception {
        new FileInputStream(arguments[0]).close();
        Files.readAllBytes(Path.of(arguments[0]));
        kept = new FileInputStream(arguments[1]);
    }
}
